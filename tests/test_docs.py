"""The manual's examples run, on tiny stand-ins for the models that they name."""

import functools
import json
import re
import shlex
import sys
import threading
from pathlib import Path

import fsspec
import numpy as np
import pyarrow.parquet
import pytest
import torch
import uvicorn
from safetensors.numpy import save_file

import jspec.models
from jspec.__main__ import main
from jspec.api import beams, sampling_params
from jspec.api.config import EngineConfig, speculative
from jspec.api.config.engine import ENGINE_KEYS
from jspec.api.config.methods import LEARNED
from jspec.bench.command import _parser as bench_parser
from jspec.cli.flags import engine_keywords
from jspec.cli.train import _parser as train_parser
from jspec.engine.engine import Engine
from tests import tiny
from tests.deployments import harness
from tests.models.paged import TOKENS, paged_logits

ROOT = Path(__file__).parents[1]
RUN = uvicorn.Server.run
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8}
SHORTER = {
    "generate": "--max-tokens 8 --max-num-seqs 1 --max-num-batched-tokens 16",
    "serve": "--port 0 --max-num-seqs 1 --max-num-batched-tokens 16",
    "train": "--max-tokens 8 --epochs 1 --layers 1 --drafts 1 --max-model-len 64 --max-num-seqs 4",
}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The arguments of each `jspec` command. A bucket is one in memory."""
    text = "\n".join(blocks(page, "sh")).replace("\\\n", "").replace("s3://", "memory://")
    lines = re.findall(r"^(?:\w+=\S+ )?(?:python -m )?jspec (.*)", text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture
def workplace(smol, hub, checkpoint, tmp_path, monkeypatch):
    """The models and files that the examples take for granted."""
    for name in "openai-community/gpt2", "distilbert/distilgpt2":
        hub(name, checkpoint("gpt2"))
    for name in "meta-llama/Llama-3.1-70B-Instruct", "meta-llama/Llama-3.2-1B-Instruct":
        hub(name, checkpoint(**WIDE))
    hub("Qwen/Qwen3-8B", checkpoint("qwen3"))
    for snapshot in tmp_path.glob("hub/*/snapshots/*"):  # So that chats are greedy, and end soon.
        settings = {"eos_token_id": list(range(0, tiny.VOCAB, 10)), "do_sample": False}
        (snapshot / "generation_config.json").write_text(json.dumps(settings))
    hub("deepseek-ai/DeepSeek-R1", tiny.CONFIGS / "deepseek-ai--DeepSeek-R1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("uvicorn.Server.run", lambda *_: None)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    Path("prompts.txt").write_text("\n".join(f"Say {n}." for n in range(20)))
    Path("reviews.csv").write_text("review_id,product,review\n1,kettle,It leaks.\n")
    Path("prompts.jsonl").write_text('{"prompt": "Hello"}\n')
    with fsspec.open("memory://bucket/in.parquet", "wb") as file:
        pyarrow.parquet.write_table(pyarrow.table({"prompt": ["Hello"]}), file)
    yield tmp_path
    fsspec.filesystem("memory").rm("bucket", recursive=True)


@pytest.fixture
def check_answers(workplace, monkeypatch):
    """Holds every greedy answer so far to transformers, and gives those answers' tokens."""
    add, asked = Engine.add, []

    def spy(engine, sequences):
        sequences = list(sequences)
        asked.extend((engine.plan.config.model, sequence) for sequence in sequences)
        add(engine, sequences)

    def check():
        answers, oracle = [], functools.cache(tiny.Oracle)
        for model, s in asked:
            assert s.finish_reason != "error", s.error
            name, answer = f"models--{model.replace('/', '--')}", s.tokens[s.prompt_length :]
            if answer and not (s.params.temperature or s.grammar or s.restrictions or s.arguments):
                for folder in workplace.glob(f"hub/{name}/snapshots/*"):
                    best = oracle(folder).logits(s.tokens[:-1])[-len(answer) :].argmax(-1)
                    assert answer == best.tolist()
                    answers.append(answer)
        return answers

    monkeypatch.setattr(Engine, "add", spy)
    return check


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if p.stem not in ("deployments", "serving") if "```" in p.read_text()],
    ids=lambda page: page.stem,
)
def test_examples_run(page, check_answers):
    """Commands that exist to take long have only their flags checked."""
    scripts = blocks(page, "python")
    for script in scripts:
        if file := re.match(r"# (\w+\.py)", script):
            Path(file[1]).write_text(script)
    for name, *flags in commands(page):
        if name == "bench" or "--epochs" in flags:
            parser = bench_parser() if name == "bench" else train_parser()
            EngineConfig.from_keywords(engine_keywords(parser.read(flags)))
        elif "--help" not in flags:
            shorter = SHORTER.get(name, "").split()[2 * ("--choices" in flags) :]
            assert main([name, *flags, *shorter]) == 0, flags
    for script in scripts:
        exec(script, {"__name__": "example"})
    assert check_answers() or page.stem not in ("README", "batch", "lookup", "sharding")


@pytest.mark.slow
def test_the_servers_example_runs(check_answers, monkeypatch):
    page = ROOT / "docs" / "serving.md"
    [command], [script], names = commands(page), blocks(page, "python"), {}

    def serve_the_script(server, listeners):
        thread = threading.Thread(target=RUN, args=[server, listeners])
        thread.start()
        try:
            exec(script.replace("8000", str(listeners[0].getsockname()[1])), names)
        finally:
            server.should_exit = True
            thread.join()

    monkeypatch.setattr("uvicorn.Server.run", serve_the_script)
    assert main([*command, *SHORTER["serve"].split(), "--max-model-len", "32"]) == 0
    *_, answer = check_answers()  # The server begins with a request of its own.
    said = names["answer"].choices[0]
    spoken = answer[: -1 if said.finish_reason == "stop" else None]
    assert said.message.content == tiny.tokenizer().decode(spoken, skip_special_tokens=True)


def test_the_deployments_commands_are_taken():
    """tests/deployments runs them."""
    lines = commands(ROOT / "docs" / "deployments.md")
    assert len(lines) == 5
    for _, *flags in lines:
        EngineConfig.from_keywords(harness.keywords(shlex.join(flags)))


def test_the_new_architecture_takes_one_file(target, tmp_path, monkeypatch):
    source = blocks(ROOT / "docs" / "architecture.md", "python")[0]
    (tmp_path / "scaled_llama.py").write_text(source)
    monkeypatch.setattr(jspec.models, "__path__", [*jspec.models.__path__, str(tmp_path)])
    folder = tiny.copy(target, tmp_path / "model", model_type="scaled_llama", embedding_scale=3)
    oracle = tiny.Oracle(target)
    oracle.model.get_input_embeddings().weight.data *= 3
    np.testing.assert_allclose(paged_logits(folder), oracle.logits(TOKENS), atol=1e-4)


def test_a_drafter_with_its_own_checkpoints_takes_two_files_and_a_line(
    make_llm, oracle, tmp_path, monkeypatch
):
    page = ROOT / "docs" / "architecture.md"
    for source in blocks(page, "python"):
        if file := re.match(r"# (?:jspec/)?(.*drafters)/(\w+\.py)", source):
            (folder := tmp_path / file[1]).mkdir(parents=True)
            (folder / file[2]).write_text(source)
            package = sys.modules[f"jspec.{file[1].replace('/', '.')}"]
            monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
    [line] = re.findall(r'^"(\w+)": "(jspec.*)",$', page.read_text(), re.MULTILINE)
    monkeypatch.setitem(LEARNED, *line)

    # Its matrix is fitted to one answer, so its drafts are right only if that has been loaded.
    texts = ([first, *oracle.greedy([first], 7)] for first in range(1, 20))
    tokens = torch.tensor(text := next(text for text in texts if len(set(text)) == len(text)))
    with torch.no_grad():
        inputs = oracle.model.get_input_embeddings()(tokens)
        states = oracle.model.model(tokens[None]).last_hidden_state[0]
    matrix = np.linalg.lstsq(inputs.numpy(), states.numpy())[0].T
    save_file({"proj.weight": np.ascontiguousarray(matrix)}, tmp_path / "model.safetensors")
    config = {"model_type": "bigram", "width": len(matrix), "vocab_size": tiny.VOCAB}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with make_llm(spec_model=tmp_path, spec_method="bigram") as llm:
        [output] = tiny.run(llm, [text[:1]], tiny.params(7))
    assert output.token_ids == text[1:]
    assert output.speculation.accepted == output.speculation.drafted == 4

    (tmp_path / "config.json").write_text(json.dumps(config | {"width": 16}))
    with pytest.raises(jspec.SetupError, match="hidden size of 16, not the target's 32"):
        make_llm(spec_model=tmp_path)


@pytest.mark.parametrize(
    ("title", "keys"),
    [
        ("The engine", ENGINE_KEYS),
        ("The speculative config", speculative._KEYS),
        ("SamplingParams", sampling_params._KEYS),
        ("BeamSearchParams", beams._KEYS),
    ],
)
def test_each_of_vllms_options_is_listed_under_what_becomes_of_it(title, keys):
    section = (ROOT / "docs" / "vllm.md").read_text().split(f"## {title}")[1].split("##")[0]
    parts = re.split(r"\*\*(?:Honoured|Ignored|Refused):?\*\*", section)[1:]
    listed = [set(re.findall(r"`(\w+)`", part)) for part in parts]
    assert listed == [keys.honoured, keys.meaningless, set(keys.unsupported)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / file if file else page
        assert path.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
