import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import Block, CacheLayout, DraftContext, Observation, RequestError, SamplingParams
from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.drafters.prediction import PredictionLookup
from jspec.plan import make_plan, memory
from jspec.plan.hardware import Hardware
from tests import tiny
from tests.drafters.lookup_oracles import Follower, counts, edited, predicted_rounds, rounds_of

PROMPTS = [tiny.prompt(30), [5], tiny.prompt(12)]
TIGHT = {"block_size": 4, "num_gpu_blocks_override": 27}
WIDTH, DRAFTS = 2100, 5


@jax.jit
def step(history, length, prediction, sizes, tokens, count):
    known = {"slots": jnp.array([0]), "lengths": length[None], "_history": history[None]}
    context = DraftContext(
        target=None, num_drafts=DRAFTS, limits=None, _sampler=None, _pages=None, **known
    )
    lookup = PredictionLookup(WIDTH)
    state = lookup.init_state(CacheLayout(1, 1, 1))
    proposal, sure, state = lookup.offer(type(state)(prediction, *sizes, state.match), context)
    block = Block(tokens[None], length[None], count[None], None, "reference")
    seen = Observation(None, context.slots, block, tokens[None], None, (), True)
    return proposal, sure, lookup.observe(state, seen).cursors


def rounds_on_device(answer, prediction):
    """Every round's drafts, confidence and cursor are also compared with the oracle's."""
    prompt, follower, done = prediction[:3], Follower(prediction), answer[:1]
    history, padded = np.resize(prompt + answer, WIDTH), np.resize(prediction, (1, WIDTH))

    def commit(tokens):
        sizes = [np.array([n]) for n in (len(prediction), follower.cursor, len(prompt))]
        inputs = history, np.int32(len(prompt + done)), padded, sizes
        outputs = step(*inputs, np.resize(tokens, DRAFTS + 1), len(tokens))
        (drafts, [count], *_), [sure], [cursor] = jax.device_get(outputs)
        assert drafts[0, :count].tolist() == prediction[follower.place :][:DRAFTS]
        follower.commit(tokens)
        assert (sure, cursor) == (follower.sure, follower.cursor)
        done.extend(tokens)

    return rounds_of(answer, lambda output: follower.drafts(output, DRAFTS), commit)[0]


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(2, 40), st.sampled_from([1, 30, 80, 1100]))
def test_matches_a_plain_alignment(seed, vocab, length):
    rng = np.random.default_rng(seed)
    prediction = rng.integers(0, vocab, length).tolist()
    answer = prediction[:10] + prediction[10:][-90:]
    for at in rng.integers(0, len(answer), 4):
        answer[at : at + rng.integers(6)] = rng.integers(0, vocab, rng.integers(1, 6)).tolist()
    rounds_on_device(answer, prediction)


TEXT, LINE = list(range(100, 220)), list(range(10, 22))
REPEATS = [token for mark in range(30, 36) for token in (*LINE, *LINE, *LINE, mark)]


@pytest.mark.parametrize(
    ("prediction", "answer", "lost"),
    [
        pytest.param(TEXT, TEXT, 0, id="the same"),
        pytest.param(TEXT, [1, 2, *TEXT], 2, id="a preamble"),
        pytest.param(TEXT, [*TEXT[:40], 1, 2, 3, *TEXT[40:]], 3, id="an insertion"),
        pytest.param(TEXT, TEXT[:20] + TEXT[80:], 1, id="a deletion"),
        pytest.param(TEXT, [*TEXT[:40], 1, *TEXT[43:]], 2, id="a replacement"),
        pytest.param(TEXT, [*TEXT[:41], 1, *TEXT[42:]], 0, id="one token for another"),
        pytest.param(TEXT, TEXT[60:] + TEXT[:60], 2, id="a move"),
        pytest.param(REPEATS, REPEATS, 0, id="repeats"),
        pytest.param(REPEATS, [*REPEATS[:80], 1, *REPEATS[81:]], 2, id="an edit in a repeat"),
        pytest.param(
            [*TEXT[:20], *LINE, 1, *TEXT[20:60], *LINE, 2, *TEXT[60:], *LINE, 3],
            [*TEXT[:20], *LINE, 1, *TEXT[20:60], *TEXT[5:15], *LINE, 2, *TEXT[60:], *LINE, 3],
            2,
            id="a copied line before a repeat",
        ),
    ],
)
def test_an_edit_costs_few_rounds(prediction, answer, lost):
    assert rounds_on_device(answer, prediction) <= 1 + -(-(len(answer) - 1) // (DRAFTS + 1)) + lost


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {}),
        tiny.extended("gpt_oss", {}),
        tiny.slow("llama", {"data_parallel_size": 2, "tensor_parallel_size": 2}),
    ],
)
def test_predictions_need_no_drafter(make_llm, checkpoint, model_type, options):
    """Beside a plain request, with several samples, and through preemption."""
    llm = make_llm(model=checkpoint(model_type), **TIGHT, **options)
    answers = [output.token_ids for output in tiny.run(llm, PROMPTS, tiny.params(40))]
    assert [key.settings for key in tiny.bursts(llm)] == [llm._plan.settings]
    assert llm._plan.settings.num_drafts == 0

    before = tiny.preemptions(llm)
    predictions = [edited(answers[0]), None, edited(answers[2])]
    requests = [tiny.params(40, n=2, prediction=prediction) for prediction in predictions]
    results = llm.generate(PROMPTS, requests)
    drafts = llm._plan.memory.predicted_drafts
    for result, answer, prediction in zip(results, answers, predictions, strict=True):
        expected = predicted_rounds(answer, prediction, drafts) if prediction else (40, 0, 0)
        assert [(o.token_ids, counts(o)) for o in result.outputs] == [(answer, expected)] * 2
        assert not prediction or expected[0] < 16
    assert tiny.preemptions(llm) > before
    assert bool(tiny.engine(llm).schedulers[0].window) == (model_type == "gpt_oss")
    tiny.assert_idle(llm)


def test_text_in_every_form(plain, caplog):
    letters = plain.get_tokenizer().convert_tokens_to_ids(list("stuvwxyz"))
    options = {"logit_bias": dict.fromkeys(letters, 50)}
    text = tiny.run_one(plain, [5], tiny.params(24, **options)).text
    parts = [{"type": "text", "text": part} for part in (text[:9], text[9:])]
    forms = [text, *({"type": "content", "content": c} for c in (text, parts)), text + "z " * 10**7]
    outputs = tiny.run(plain, [[5]] * 4, [tiny.params(24, prediction=p, **options) for p in forms])
    assert all(o.text == text and o.speculation.accepted >= 19 for o in outputs)
    assert caplog.text.count("is cut to at most 96 tokens") == 1


@pytest.mark.slow
def test_the_command_line_takes_a_prediction(target, capsys):
    flags = f"--model {target} --max-tokens 3 --max-model-len 96 --max-num-seqs 4 --temperature 0"
    assert main(["generate", "hello", *flags.split(), "--prediction", "hi"]) == 0
    assert "of 1 drafts accepted" in capsys.readouterr().err


@pytest.mark.parametrize(
    "prediction",
    [3, b"ab", ["a"], [1.0], [True], {"content": "a"}, {"type": "content", "content": [{}]}],
)
def test_a_prediction_of_the_wrong_kind(prediction):
    with pytest.raises(RequestError, match=r"prediction is .* must be"):
        SamplingParams(prediction=prediction)


def test_predictions_that_cannot_run(plain, make_llm, checkpoint):
    for llm, prediction, message in [
        (plain, [5, 2**70], "prediction has token id"),
        (plain, [-1], "prediction has token id -1"),
        (plain, "\ud800", "not valid Unicode"),
        (make_llm(skip_tokenizer_init=True), "a", "needs a tokenizer"),
        (make_llm(model=checkpoint("qwen3_next")), [5], 'recurrent.*"method": "suffix"'),
    ]:
        with pytest.raises(RequestError, match=message):
            tiny.run_one(llm, [5], tiny.params(prediction=prediction))


def test_plain_traffic_keeps_its_memory(monkeypatch):
    def plan():
        keywords = {"model": tiny.CONFIGS / "Qwen--Qwen3-8B", "load_format": "dummy"}
        return make_plan(EngineConfig.from_keywords(keywords), Hardware.named("H100", 0.9)).memory

    usual = plan()
    assert [usual.drafts_with_predictions(rows) for rows in (1, 64, 128, 256)] == [7, 7, 6, 2]
    assert usual.layout.rewind == 0
    monkeypatch.setattr(memory, "_PREDICTED_DRAFTS", 0)
    monkeypatch.setattr(memory, "MAX_PREDICTED_TOKENS", 0)
    assert 0.998 < usual.layout.num_pages / plan().layout.num_pages < 1


@pytest.mark.slow
@pytest.mark.parametrize(("round_tokens", "drafted"), [(12, (2,)), (7, ())])
def test_a_batch_too_large_for_all_drafts_gets_fewer(
    make_llm, oracle, monkeypatch, caplog, round_tokens, drafted
):
    monkeypatch.setattr(memory._Sizer, "_working", lambda self, _: round_tokens * self.scoring)
    answer = oracle.greedy([5], 7)
    output = tiny.run_one(make_llm(), [5], tiny.params(7, prediction=answer))
    assert output.token_ids == answer
    assert output.speculation.accepted_by_position == drafted * 2
    assert ("Predictions are not used in batches of 4 rows" in caplog.text) == (not drafted)
