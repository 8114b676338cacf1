"""Structured output: the target's own distribution over the tokens that a grammar allows."""

import contextlib
import json
import threading
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pydantic
import pytest
from scipy.stats import chisquare

from jspec import RequestError, SamplingParams, StructuredOutputsParams
from jspec.engine import step
from jspec.executor.runner import Runner
from jspec.text import masks, schemas
from jspec.text.grammar import ANY, Grammar
from jspec.text.prompts import Prompt
from tests import tiny
from tests.decode.exact import next_probs

PROMPT = tiny.prompt(9)
BARE = Prompt(None, PROMPT)
DIGITS = {"regex": "[0-9]{6}-[x-z]{9}"}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "é": {"enum": ["a", 1]}},
    "required": ["n", "é"],
    "additionalProperties": False,
}
AMBIGUOUS = 'start: s "!"\ns: s s s | s s | /[a-z]/'


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """Or a busy machine would cut drafts."""
    monkeypatch.setattr(masks, "PATIENCE", 60)


def params(form, **options):
    return SamplingParams(
        **{"temperature": 0, "max_tokens": 60, **options}, structured_outputs=form
    )


def ids(text):
    return tiny.tokenizer().convert_tokens_to_ids(list(text))


def only(logits, allowed):
    return np.where(np.isin(np.arange(len(logits)), ids(allowed)), logits, -np.inf)


def test_greedy_output_is_the_best_allowed_token_and_neighbours_are_untouched(speculative, oracle):
    expected = []
    for allowed in ["0123456789"] * 6 + ["-"] + ["xyz"] * 9:
        expected.append(int(only(oracle.logits(PROMPT + expected)[-1], allowed).argmax()))
    requests = [params(DIGITS), params(DIGITS), tiny.params(40)]
    guided, _, free = tiny.run(speculative, [PROMPT] * 3, requests)
    assert (guided.token_ids, guided.finish_reason) == (expected, "stop")
    assert guided.speculation.accepted > 0 and guided.speculation.drafted < 4 * 16
    assert free.token_ids == oracle.greedy(PROMPT, 40)
    tiny.assert_idle(speculative)


def test_beside_a_grammar_the_others_keep_their_bursts_and_their_overlap(
    plain, speculative, oracle, monkeypatch
):
    expected, launch, bursts = tiny.run_one(plain, PROMPT, params(DIGITS)), Runner.launch, []

    def spy(self, program, batches, rounds):
        guided = any(s.grammar and not s.finished for s in scheduler.running)
        rows = batches[0].decoding
        bursts.extend([(rounds, any(s.ahead for s in rows), len(rows))] * bool(guided and rows))
        return launch(self, program, batches, rounds)

    [scheduler] = tiny.engine(speculative).schedulers
    monkeypatch.setattr(Runner, "launch", spy)
    monkeypatch.setattr(step, "_AWAITED_BURST", 1e9)  # No round is too slow to overlap.
    monkeypatch.setattr(step.Stepper, "_burst_length", lambda *_: 2)
    monkeypatch.setattr(tiny.engine(speculative).stepper, "_is_slow", False)
    requests = [params(DIGITS), tiny.params(80), tiny.params(80)]
    guided, free, _ = tiny.run(speculative, [PROMPT] * 3, requests)
    assert guided.token_ids == expected.token_ids
    assert free.token_ids == oracle.greedy(PROMPT, 80) and free.speculation.accepted > 0
    assert {rounds for rounds, *_ in bursts[:8]} == {2}
    assert all(overlaps for _, overlaps, _ in bursts[2:8])
    assert {2, 3} <= {size for *_, size in bursts}  # It joins a burst whenever its mask is ready.


@pytest.mark.parametrize(
    ("form", "holds"),
    [
        ({"json": SCHEMA, "disable_any_whitespace": True}, lambda t: json.loads(t)["n"] < 100),
        (StructuredOutputsParams(choice=['a "b"', "ça"]), lambda t: t in ('a "b"', "ça")),
        ({"grammar": 'root ::= "(" [a-f] [a-f] ")"'}, lambda t: t[::3] == "()"),
        ({"grammar": 'start: "<" /[a-f]{4}/ ">"'}, lambda t: t[::5] == "<>"),
    ],
)
def test_one_seed_gives_one_valid_text_with_any_drafter(plain, speculative, form, holds):
    requests = [params(form, temperature=1, top_k=3, seed=seed) for seed in range(4)]
    expected, actual = (tiny.run(llm, [PROMPT] * 4, requests) for llm in (plain, speculative))
    assert [o.token_ids for o in actual] == [o.token_ids for o in expected]
    assert all(holds(o.text) and o.finish_reason == "stop" for o in actual)


@pytest.mark.slow
def test_samples_follow_the_masked_distribution(make_llm, sibling, oracle, monkeypatch):
    # Late masks would stagger the samples, and beside prefill a grammar gets no drafts.
    monkeypatch.setattr(step, "_MASK_WAIT", 60)
    request = params({"regex": "[x-z]{4}"}, temperature=2, top_k=2, n=2000)
    exact = {(): 1.0}
    for _ in range(4):
        exact = {
            (*output, token): share * p
            for output, share in exact.items()
            for logits in [only(oracle.logits([*PROMPT, *output])[-1], "xyz")]
            for token, p in enumerate(next_probs(logits, PROMPT, list(output), request))
            if p
        }
    llm = make_llm(sibling, max_num_seqs=100)
    [result] = llm.generate({"prompt_token_ids": PROMPT}, request, use_tqdm=False)
    counts = Counter(tuple(output.token_ids) for output in result.outputs)
    assert counts.keys() <= exact.keys()
    assert chisquare([counts[o] for o in exact], [2000 * p for p in exact.values()]).pvalue > 1e-3
    accepted = sum(output.speculation.accepted for output in result.outputs)
    assert 200 < accepted < sum(output.speculation.drafted for output in result.outputs) - 200


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh", [tiny.extended({}), {"tensor_parallel_size": 2, "data_parallel_size": 2}]
)
def test_with_a_prediction_and_on_a_mesh(plain, make_llm, sibling, mesh):
    expected = tiny.run_one(plain, PROMPT, params(DIGITS))
    requests = [params(DIGITS, prediction=expected.token_ids), params(DIGITS)]
    predicted, drafted = tiny.run(make_llm(sibling, **mesh), [PROMPT] * 2, requests)
    assert predicted.token_ids == drafted.token_ids == expected.token_ids
    assert predicted.speculation.accepted > drafted.speculation.accepted


def test_a_grammar_starts_where_reasoning_ends_even_inside_a_block(plain):
    grammar = Grammar(
        StructuredOutputsParams(regex="[0-9]x"), plain._plan, Prompt(None, [], thinking="open")
    )
    assert all(map(grammar.advance, ids("why</thi")))
    for _ in range(2):  # Looking ahead leaves it as it was.
        found = grammar.masks(ids("nk>7y"))
        allowed = [np.flatnonzero(np.unpackbits(m.view("u1"), bitorder="little")) for m in found]
        assert (found[:3] == ANY).all()
        assert [tokens.tolist() for tokens in allowed[3:]] == [ids("0123456789"), ids("x")]
    assert all(map(grammar.advance, ids("nk>7x")))
    assert grammar.is_complete


def test_a_long_chain_of_references_does_not_end_the_process(plain):
    links = {f"{n}": {"properties": {"x": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(4000)}
    schema = {"$ref": "#/$defs/0", "$defs": links | {"4000": {"const": 1}}}
    with contextlib.suppress(RequestError):
        assert (
            Grammar(StructuredOutputsParams(json=schema), plain._plan, BARE)
            .masks(ids('{"x":'))
            .any()
        )


def test_a_costly_grammar_loses_its_drafts_and_then_ends_with_a_reason(plain, monkeypatch):
    monkeypatch.setattr(masks, "_EARNED_PER_MASK", 0)
    monkeypatch.setattr(masks, "QUICK", 0.001)
    grammar = Grammar(StructuredOutputsParams(grammar=AMBIGUOUS), plain._plan, BARE)
    kept = []
    for _ in range(2000):
        assert grammar.prepare() is grammar.prepare()
        kept.append(len(grammar.masks(ids("aa"))) - 1)
        if not grammar.advance(*ids("a")):
            break
    assert (max(kept), kept[-2]) == (2, 0)
    assert "takes too long" in grammar.problem


def test_costly_grammars_wait_for_each_other_and_a_cheap_one_for_none(plain, monkeypatch):
    def begun():
        grammar = Grammar(StructuredOutputsParams(regex="a+"), plain._plan, BARE)
        assert grammar.advance(*ids("a"))
        return grammar

    monkeypatch.setattr(masks, "QUICK", 60)
    cheap = begun()
    monkeypatch.setattr(masks, "QUICK", -1)
    costly, release = [begun() for _ in range(40)], threading.Event()
    masks._slow_lane.submit(release.wait, 60)
    try:
        waiting = [grammar.prepare() for grammar in costly]
        assert cheap.prepare().result(30).any()
        assert not any(future.done() for future in waiting)
    finally:
        release.set()
    assert all(future.result(30).any() for future in waiting)


def test_drafts_that_the_scout_is_stuck_on_are_cut_and_change_nothing(plain, monkeypatch):
    grammar = Grammar(StructuredOutputsParams(regex="xy|zz"), plain._plan, BARE)
    release = threading.Event()
    monkeypatch.setattr(masks, "PATIENCE", 0)
    monkeypatch.setattr(masks.Scout, "_look_ahead", lambda *_: release.wait(60))
    try:
        assert len(grammar.masks(ids("xy"))) == 1
        assert grammar.advance(*ids("z"))
        [mask] = grammar.masks([])
    finally:
        release.set()
    assert [t for t in range(tiny.VOCAB) if masks.allows(mask, t)] == ids("z")


@pytest.mark.parametrize(
    ("kind", "good", "bad", "keyword"),
    [
        (set[Literal["a", "b"]], ["b", "a"], ["a", "a"], "uniqueItems"),
        (dict[Literal["a", "b"], int], {"a": 1}, {"c": 1}, "enum"),
        (Annotated[str, pydantic.Field(json_schema_extra={"pattern": "^(?!0)"})], "1", "0", "pat"),
        (tuple[Path, bytes, pydantic.SecretStr], ["/x", "y", "z"], None, None),
    ],
)
def test_pydantics_schemas_are_followed_and_the_rest_is_checked(plain, kind, good, bad, keyword):
    def follows(value):
        grammar = Grammar(StructuredOutputsParams(json=schema), plain._plan, BARE)
        tokens = tiny.tokenizer().encode(json.dumps({"x": value}))
        assert all(map(grammar.advance, tokens[:-1]))
        return grammar.advance(tokens[-1]) and grammar.is_complete, grammar.problem

    schema = pydantic.create_model("Form", x=(kind, ...)).model_json_schema()
    assert follows(good) == (True, "")
    if keyword:
        is_whole, problem = follows(bad)
        assert not is_whole and f"breaks the schema's {keyword}" in problem


def test_checking_an_answer_is_exact_and_bounded():
    assert not schemas.violation({"multipleOf": 0.1}, 0.3)
    assert not schemas.violation({"uniqueItems": True}, [1, True, [1], [True]])
    assert schemas.violation({"uniqueItems": True}, [{"a": 1}, {"a": 1.0}])
    closed = {"patternProperties": {"^a": {"const": 1}}, "additionalProperties": False}
    assert [bool(schemas.violation(closed, v)) for v in ({"a": 1}, {"a": 2}, {"b": 1})] == [0, 1, 1]
    doubling = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(50)}
    for schema in [
        {"pattern": "^(a|aa)+$"},
        {"$ref": "#/$defs/0", "$defs": doubling | {"50": {}}},
        {"not": {"$ref": "elsewhere.json"}},
    ]:
        assert "cannot be checked" in schemas.violation(schema, "a" * 60 + "!")


def test_a_dead_end_fails_alone(speculative, oracle):
    banned = params({"choice": ["x"]}, logit_bias={ids("x")[0]: -np.inf})
    failed, other = tiny.run(speculative, [PROMPT] * 2, [banned, tiny.params()])
    assert (failed.finish_reason, failed.token_ids) == ("error", [])
    assert other.token_ids == oracle.greedy(PROMPT, 20)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({}, "exactly one"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"self": "a"}, "no option 'self'"),
        ({"regx": "a"}, "Did you mean 'regex'"),
        ({"choice": "ab"}, "list of strings"),
        ({"regex": "a" * 300_000}, "Shorten it"),
        ({"json_object": True, "whitespace_pattern": " " * 2**23}, "Shorten it"),
        ({"regex": "((a{1000}){1000}){1000}"}, "repeats a part"),
        ({"regex": "("}, "Cannot follow"),
        ({"json": "{"}, "Cannot follow"),
        ({"json": {"type": "nothing"}}, "Cannot follow"),
        ({"json": {"const": {1}}}, "JSON's types"),
        ({"grammar": "start: missing"}, "Cannot follow"),
    ],
)
def test_refusals(plain, form, message):
    with pytest.raises(RequestError, match=message):
        tiny.run_one(plain, PROMPT, params(form))
