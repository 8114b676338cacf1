"""lm-evaluation-harness gives the scores of its own `hf` model, on tasks in local files."""

import json
import runpy

import pytest

from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.extended]

TASKS = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
        "metric_list": [{"metric": "bits_per_byte"}],
    },
    "generation": {
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.mark.parametrize("flags", [[], ["--apply_chat_template"]], ids=["plain", "chat"])
def test_scores_are_those_of_the_hf_model(target, sibling, oracle, tmp_path, monkeypatch, flags):
    """The longer questions take several windows, or are cut."""
    for name in "datasets.config.HF_HUB_OFFLINE", "huggingface_hub.constants.HF_HUB_OFFLINE":
        monkeypatch.setattr(name, True)
    tokenizer, data = tiny.tokenizer(), tmp_path / "rows.jsonl"
    with data.open("w") as file:
        for n in range(8):
            question = f"Is {n} a café, {'or a bad face, ' * 2 * n}then?"
            answer = tokenizer.decode(oracle.greedy(tokenizer.encode(question), 12), True)
            row = {"question": question, "choices": ["ab", "z", "né"], "label": n % 3}
            print(json.dumps(row | {"answer": answer.split("e")[0].split("\n")[0]}), file=file)
    source = {"data_files": {"test": str(data)}, "cache_dir": str(tmp_path / "cache")}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
    for name, task in TASKS.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    def evaluate(model, arguments):
        output, tasks = tmp_path / model, [str(tmp_path / f"{name}.yaml") for name in TASKS]
        words = ["--model", model, "--model_args", f"pretrained={target},max_length=94,{arguments}"]
        words += [
            "--tasks",
            *tasks,
            "--device",
            "cpu",
            "--output_path",
            str(output),
            "--log_samples",
        ]
        monkeypatch.setattr("sys.argv", ["lm_eval", *words, *flags])
        with pytest.raises(SystemExit, match="0"):
            runpy.run_module("jspec.lm_eval", run_name="__main__")
        [scores], answers = output.glob("*/results_*.json"), []
        for path in sorted(output.glob("*/samples_*.jsonl")):
            rows = [json.loads(line)["filtered_resps"] for line in path.read_bytes().splitlines()]
            answers.append([answer for row in rows for answer in row])
        scores = json.loads(scores.read_text())["results"]
        return {
            (t, k): v for t in TASKS for k, v in scores[t].items() if "," in k and "stderr" not in k
        }, answers

    expected, (choices, texts, totals) = evaluate("hf", "dtype=float32")
    scores, answers = evaluate("jspec", f"max_num_seqs=4,spec_model={sibling},spec_tokens=4")
    assert scores == pytest.approx(expected, rel=1e-5)
    assert flags or 0 < scores["generation", "exact_match,none"] < 1
    assert [float(c[0]) for c in answers[0]] == pytest.approx(
        [float(c[0]) for c in choices], abs=1e-3
    )
    assert ([c[1] for c in answers[0]], answers[1]) == ([c[1] for c in choices], texts)
    assert list(map(float, answers[2])) == pytest.approx(list(map(float, totals)), abs=1e-3)
