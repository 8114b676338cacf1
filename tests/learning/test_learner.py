"""A drafter that keeps learning, through the engine."""

import itertools
import json
import re
import threading

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jspec import LLM, Speculation
from jspec.__main__ import main
from jspec.learning import learner as learner_module
from jspec.learning.clips import Clips
from jspec.learning.programs import Programs
from jspec.learning.share import TimeShare
from jspec.pallas_kernels import from_storage
from tests import learned, tiny
from tests.training.teacher import prompt

pytestmark = pytest.mark.slow
SIZES = {"skip_tokenizer_init": True, "max_model_len": 48, "max_num_seqs": 4}
HELD_OUT = [prompt(seed) for seed in range(1000, 1008)]


@pytest.fixture(autouse=True)
def a_step_for_each_burst(monkeypatch):
    """Or counts of steps would depend on timing."""

    def earn(time, seconds):
        time.served, time._balance, time._step = time.served + seconds, 1e-9, 0
        time.clock = lambda: time.spent

    def spend(time):
        time._balance = 0

    step = learner_module.Learner._step
    monkeypatch.setattr(TimeShare, "earn", earn)
    monkeypatch.setattr(TimeShare, "covers_a_step", property(lambda time: time._balance > 0))
    monkeypatch.setattr(
        learner_module.Learner, "_step", lambda self: (step(self), spend(self.time))
    )


def start(model, drafter, keys=(), **options):
    keys = {"model": drafter, "learning_share": 0.5, **dict(keys)}
    llm = LLM(model, speculative_config=keys, **SIZES | options)
    tiny.engine(llm).stepper.max_rounds = 2
    return llm


def serve(llm, count, first=0, lead=()):
    return tiny.run(
        llm, [[*lead, *prompt(n)] for n in range(first, first + count)], tiny.params(26)
    )


def metric(llm, name):
    return next(m.value for m in llm.get_metrics() if m.name == f"jspec:learning_{name}")


def held_out(llm):
    """Tokens per round, and the answers. Nothing is learnt from prompts with a salt."""
    prompts = [{"prompt_token_ids": tokens, "cache_salt": "x"} for tokens in HELD_OUT]
    outputs = [r.outputs[0] for r in llm.generate(prompts, tiny.params(26), use_tqdm=False)]
    total = sum((output.speculation for output in outputs), Speculation())
    return total.tokens_per_round, [output.token_ids for output in outputs]


def saved(llm, folder):
    return load_file(llm.save_drafter(folder) / "model.safetensors")


def equal(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[n], second[n]) for n in first)


@pytest.fixture
def drawn(monkeypatch):
    """`drawn(llm)` is a list that gets each text that a step reads, with its states."""

    def watch(llm):
        texts, draw, engine = [], Clips.draw, tiny.engine(llm)

        def watched(clips):
            (row, sources, _), _ = result = draw(clips)
            states = np.asarray(from_storage(engine.runner.tape.states))
            each = states.reshape(len(engine.schedulers), -1, *states.shape[-2:])
            own = each[engine.learner._clips.index(clips)]
            for first in np.unique(row.first[row.end > 0]):
                known = slice(first, row.end[first] - 1)
                texts.append((row.tokens[known].tolist(), own[sources[known]]))
            return result

        monkeypatch.setattr(Clips, "draw", watched)
        return texts

    return watch


def check_states(folder, taps, drawn, texts):
    """Against transformers. They are kept in bfloat16."""
    model = tiny.Oracle(folder).model
    assert len(drawn) > 20
    for tokens, states in drawn[:: len(drawn) // 12]:
        errors = []
        for text, at in (
            (t, n) for t in texts for n in range(len(t)) if t[n:][: len(tokens)] == tokens
        ):
            with torch.no_grad():
                layers = model(torch.tensor([text]), output_hidden_states=True).hidden_states
            inner = [index for index, tap in enumerate(taps) if tap < len(layers) - 1]
            expected = np.stack(
                [layers[n][0, at:][: len(tokens)] for n in (*np.take(taps, inner), -1)], 1
            )
            errors.append(np.abs(states[:, [*inner, -1]] - expected).max() / np.abs(expected).max())
        assert min(errors) < 2**-8


def test_it_learns_and_keeps_what_it_has_learnt(teacher, novice, tmp_path, drawn):
    llm, expected = (
        start(teacher, novice("dflash")),
        [tiny.Oracle(teacher).greedy(p, 26) for p in HELD_OUT[:3]],
    )
    engine, texts = tiny.engine(llm), drawn(llm)
    before, answers = held_out(llm)
    assert metric(llm, "steps") == 0 and answers[:3] == expected
    outputs, compiled = serve(llm, 16), []
    check_states(
        teacher,
        engine.plan.drafting.drafter.taps,
        texts,
        [prompt(n) + o.token_ids for n, o in enumerate(outputs)],
    )

    def note(event, *_, **__):
        compiled.extend([event] * ("jaxpr_to_mlir" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    first_loss = metric(llm, "loss")
    serve(llm, 200, 16)
    after, again = held_out(llm)
    assert before < 1.1 and after > 1.5 and again == answers
    assert metric(llm, "loss") < 0.6 * first_loss and metric(llm, "skipped_steps") == 0
    assert 4000 < metric(llm, "tokens") <= 216 * 25

    # The weights are read from their files again here, and the drafter's have not changed there.
    learnt = saved(llm, tmp_path)
    llm.sleep(level=2)
    assert equal(saved(llm, tmp_path), learnt)
    assert all(isinstance(a, np.ndarray) for a in jax.tree.leaves(engine.learner._progress))
    llm.wake_up()
    assert held_out(llm)[0] > 1.5 and equal(saved(llm, tmp_path), learnt)
    steps = metric(llm, "steps")
    serve(llm, 8)
    jax.monitoring.unregister_event_duration_listener(note)
    assert metric(llm, "steps") > steps and not compiled
    shape = ",".join(map(str, engine.runner.tape.states.shape))
    for program in tiny.bursts(llm).values():
        made = re.findall(rf"\[{shape}\]\S* ([\w-]+)\(", program.as_text())
        assert made and "copy" not in made
    tiny.assert_idle(llm)


@pytest.mark.extended
def test_it_is_saved_whole_and_follows_new_weights(teacher, novice, tmp_path):
    llm = start(teacher, novice("dflash"))
    serve(llm, 200)
    llm.reset_prefix_cache()  # Which also ends learning from those answers.
    learnt, figures = saved(llm, tmp_path), held_out(llm)
    with LLM(tmp_path, **SIZES) as reopened:
        assert held_out(reopened) == figures
    folders = tmp_path, novice("dflash")
    config, original = (json.loads((folder / "config.json").read_text()) for folder in folders)
    assert config == original | {"jspec_learnt_tokens": metric(llm, "tokens")}

    name = "model.norm.weight"
    llm.update_weights({name: -load_file(teacher / "model.safetensors")[name]})
    assert held_out(llm)[0] < 1.2 and equal(saved(llm, tmp_path), learnt)
    serve(llm, 100)
    assert held_out(llm)[0] > 1.4

    llm.start_draft_weight_update()
    llm.update_weights(novice("dflash"))
    llm.finish_weight_update()
    steps = metric(llm, "steps")
    serve(llm, 8)
    given = load_file(novice("dflash") / "model.safetensors")
    near, far = (
        max(np.abs(w[n] - given[n]).max() for n in given) for w in (saved(llm, tmp_path), learnt)
    )
    assert metric(llm, "steps") > steps and 0 < near < far / 10


@pytest.mark.extended
def test_what_was_learnt_outlasts_the_end_of_learning(teacher, novice, tmp_path):
    keys = {"learning_folder": str(tmp_path / "live")}
    with start(teacher, novice("dflash"), keys) as llm:
        serve(llm, 8)
        learnt = saved(llm, tmp_path / "before")
        assert metric(llm, "steps")
        tiny.engine(llm).learner._stop(MemoryError("no room"))
        llm.sleep(level=2)
        llm.wake_up()
        serve(llm, 1)
    assert equal(load_file(tmp_path / "live" / "model.safetensors"), learnt)


@pytest.mark.extended
def test_a_run_from_the_original_keeps_a_saved_drafter_that_has_learnt_more(
    teacher, novice, tmp_path, caplog
):
    kept = []
    for prompts in 24, 8:
        with start(teacher, novice("dflash"), {"learning_folder": str(tmp_path)}) as llm:
            serve(llm, prompts)
            assert metric(llm, "steps")
        kept.append(load_file(tmp_path / "model.safetensors"))
    assert equal(*kept) and "has learnt from more tokens" in caplog.text


def test_a_step_that_is_not_finite_changes_nothing(teacher, novice, tmp_path, caplog):
    llm = start(teacher, novice("dflash"))
    engine, learner = tiny.engine(llm), tiny.engine(llm).learner
    serve(llm, 8)
    tape, steps = engine.runner.tape, learner.tally.steps
    kept, weights = jax.tree.map(np.array, learner._progress), saved(llm, tmp_path)
    infinite = np.full(tape.states.shape, 0x7F80, np.uint16)
    engine.runner.tape = tape._replace(states=jax.device_put(infinite, tape.states.sharding))
    learner._step()
    assert (metric(llm, "skipped_steps"), metric(llm, "steps")) == (
        1,
        steps,
    ) and "not finite" in caplog.text
    assert jax.tree.all(jax.tree.map(np.array_equal, learner._progress, kept))
    assert equal(saved(llm, tmp_path), weights)
    llm.reset_prefix_cache()
    serve(llm, 8)
    assert metric(llm, "steps") > steps and np.isfinite(metric(llm, "loss"))


@pytest.mark.extended
@pytest.mark.parametrize(
    ("method", "vocab", "keys", "options"),
    [
        ("eagle3", 44, {"num_tree_nodes": 7}, {"num_gpu_blocks_override": 24, "block_size": 4}),
        (
            "dspark",
            44,
            {"prompt_lookup_min": 12},
            {"data_parallel_size": 2, "pipeline_parallel_size": 2},
        ),
    ],
)
def test_each_method_learns(teacher, novice, drawn, method, vocab, keys, options):
    llm = start(teacher, novice(method, vocab), keys, **options)
    texts, lead = drawn(llm), list(range(1, 10))
    before, answers = held_out(llm)
    outputs = serve(llm, 12, lead=lead)
    whole = [lead + prompt(n) + output.token_ids for n, output in enumerate(outputs)]
    check_states(teacher, tiny.engine(llm).plan.drafting.drafter.taps, texts, whole)
    serve(llm, 300)
    after, again = held_out(llm)
    assert after > 1.8 and before < 1.3 and again == answers
    if "num_tree_nodes" in keys:
        assert tiny.preemptions(llm) and any(key.is_tree for key in tiny.bursts(llm))

    learner = tiny.engine(llm).learner
    memory = learner._compiled.result().step.memory_analysis()
    held = sum(
        a.addressable_data(0).nbytes
        for a in jax.tree.leaves((learner._progress, tiny.engine(llm).runner.tape))
    )
    assert 1 < llm.plan.memory["learning"] / (held + memory.temp_size_in_bytes) < 4


@pytest.mark.extended
def test_a_mesh_learns_what_one_device_does(checkpoint, tmp_path):
    """Four devices share two key heads, so each of those has gradients from two."""
    folder, weights = checkpoint(num_hidden_layers=6), []
    drafter = learned.save(tmp_path / "drafter", "dflash", folder, kv_heads=2)
    for ways in 1, 4:
        with start(folder, drafter, {"learning_rate": 0.01}, tensor_parallel_size=ways) as llm:
            stepper = tiny.engine(llm).stepper
            stepper.max_rounds, stepper.overlap = 1, False  # So both take the same steps.
            serve(llm, 8)
            weights.append(saved(llm, tmp_path / "learnt"))
    original = load_file(drafter / "model.safetensors")
    for name, first in original.items():
        alone, divided = (each[name] - first for each in weights)
        assert np.linalg.norm(divided - alone) < 0.02 * np.linalg.norm(alone), name


@pytest.mark.extended
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("dflash-causal", {"dtype": "bfloat16"}),
        ("dspark-specforge", {"quantization": "int8", "kernels": "interpret"}),
    ],
)
def test_a_published_layout_learns_and_is_saved_as_it_came(checkpoint, tmp_path, layout, options):
    folder = checkpoint(num_hidden_layers=6)
    drafter = learned.save(tmp_path / "drafter", layout, folder)
    with start(folder, drafter, {"learning_rate": 0.03}, **options) as llm:
        serve(llm, 8)
        learnt = saved(llm, tmp_path / "learnt")
        assert metric(llm, "steps") and not metric(llm, "skipped_steps")
    original = load_file(drafter / "model.safetensors")
    assert {n: (t.shape, t.dtype) for n, t in learnt.items()} == {
        n: (t.shape, t.dtype) for n, t in original.items()
    }
    for name, first in original.items():
        assert 0.01 < np.abs(learnt[name] - first).max() < 0.3, name


@pytest.mark.extended
def test_it_learns_while_no_drafts_are_made(teacher, novice, tmp_path):
    with start(
        teacher, novice("dflash"), {"num_speculative_tokens_per_batch_size": [[1, 4, 0]]}
    ) as llm:
        assert not any(output.speculation.drafted for output in serve(llm, 200))
        llm.save_drafter(tmp_path)
    with LLM(tmp_path, **SIZES) as reopened:
        assert held_out(reopened)[0] > 1.4


@pytest.mark.extended
def test_cached_prefixes_are_renewed_as_the_drafter_changes(teacher, novice):
    llm, lead = start(teacher, novice("dflash")), list(range(1, 18))
    serve(llm, 1, lead=lead)
    found = []
    for first in itertools.takewhile(lambda _: metric(llm, "steps") < 80, itertools.count()):
        serve(llm, 4, 4 * first)
        [result] = llm.generate([lead + prompt(first)], tiny.params(1), use_tqdm=False)
        found.append(result.num_cached_tokens)
    assert found.count(0) == 1 and found.count(16) == len(found) - 1 > 2


@pytest.mark.extended
@pytest.mark.background
def test_no_request_waits_for_learning_to_compile_or_ends_with_it(
    teacher, novice, monkeypatch, caplog
):
    asked, allowed = threading.Event(), threading.Event()

    def compile_(*_):
        asked.set()
        assert allowed.wait(120)
        raise MemoryError("no room")

    monkeypatch.setattr(Programs, "compile", compile_)
    llm = start(teacher, novice("dflash"))
    while not asked.is_set():
        serve(llm, 8)
    answers = [output.token_ids for output in serve(llm, 8)]
    allowed.set()
    tiny.engine(llm).learner._compiled.exception()
    assert [output.token_ids for output in serve(llm, 8)] == answers
    assert caplog.text.count("stopped learning, and drafts on: no room") == 1


@pytest.mark.extended
def test_batch_jobs_save_as_they_go_and_the_next_carries_on(teacher, novice, tmp_path, monkeypatch):
    rows = [{"prompt_token_ids": prompt(seed)} for seed in range(12)]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    folder, counts, write = tmp_path / "live", [], learner_module.write_learnt
    monkeypatch.setattr(learner_module, "_SAVE_SECONDS", 0)
    monkeypatch.setattr(
        learner_module, "write_learnt", lambda *a: (counts.append(a[-1]), write(*a))[1]
    )
    for number, drafter in enumerate([novice("dflash"), folder]):
        words = "generate --skip-tokenizer-init --max-model-len 48 --max-num-seqs 4 --max-tokens 26"
        paths = "--input", tmp_path / "in.jsonl", "--output", tmp_path / f"{number}.jsonl"
        flags = "--model", drafter, "--spec-learning-share", 0.5, "-sc.learning_folder", folder
        assert main([*words.split(), *map(str, [*paths, *flags])]) == 0
    assert len(counts) > 4 and counts == sorted(counts)
    assert json.loads((folder / "config.json").read_text())["jspec_learnt_tokens"] == counts[-1]
    assert sorted(file.name for file in folder.iterdir()) == ["config.json", "model.safetensors"]
