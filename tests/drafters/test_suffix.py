import io
import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import DraftContext
from jspec.api.config import EngineConfig
from jspec.drafters.suffix import Corpus, SuffixDrafter
from jspec.executor.cluster import _Unpickler
from jspec.executor.corpus import HostCorpus
from jspec.plan import make_plan
from tests import tiny
from tests.drafters.lookup_oracles import counts, newest, rounds_of, suffix_drafts

PROMPTS = [tiny.prompt(30), tiny.prompt(12)]


def proposer(drafter):
    def propose(corpus, history, lengths):
        known = {"slots": np.array([1, 0]), "lengths": lengths, "_history": history}
        context = DraftContext(
            target=None, num_drafts=4, limits=None, _sampler=None, _pages=None, **known
        )
        return drafter.propose(corpus, context)[0]

    return jax.jit(propose)


@pytest.mark.parametrize(
    ("capacity", "most", "longest"), [(23, 3, 30), tiny.slow(20_000, 99, 9000)]
)
def test_matches_a_plain_search_of_the_newest_responses(capacity, most, longest):
    drafter, hits = SuffixDrafter(2, 5, capacity, most), []
    propose, update = proposer(drafter), jax.jit(Corpus.updated)

    @settings(max_examples=30 if capacity < 100 else 4)
    @given(seed=st.integers(0, 999), vocab=st.integers(2, 6))
    def check(seed, vocab):
        rng, responses = np.random.default_rng(seed), []
        host, corpus = HostCorpus(capacity, most), drafter.init_state(None)
        for _ in range(4):
            for length in rng.integers(1, rng.choice([8, longest, longest]), 2):
                responses.append(rng.integers(0, vocab, length).tolist())
                host.add(responses[-1])
            for change in host.updates():
                corpus = update(corpus, change)
            history, lengths = rng.integers(0, vocab, (2, 12)), rng.integers(1, 13, 2)
            proposal = propose(corpus, history, lengths)
            for row, slot in enumerate([1, 0]):
                text = history[slot, : lengths[row]].tolist()
                expected = suffix_drafts(text, newest(responses, capacity, most), 4, 2, 5)
                assert proposal.tokens[row, : proposal.lengths[row]].tolist() == expected
                hits.append(expected != suffix_drafts(text, [], 4, 2, 5))

    check()
    assert sum(hits) > 10


def test_no_match_or_draft_runs_across_two_responses():
    drafter, host = SuffixDrafter(1, 4, 40, 9), HostCorpus(40, 9)
    for response in [2, 3, 7], [9, 1, 2], [3, 8, 8]:
        host.add(response)
    corpus = drafter.init_state(None).updated(*host.updates())
    history = np.array([[5, 5, 9], [1, 2, 3]])
    tokens, lengths, *_ = proposer(drafter)(corpus, history, np.array([3, 3]))
    assert [tokens[row, : lengths[row]].tolist() for row in range(2)] == [[7], [1, 2]]


def held(llm):
    """The responses in the device's corpus, once a burst has brought it up to date."""
    tiny.run_one(llm, [5], tiny.params(1))
    corpus = jax.device_get(tiny.engine(llm).runner._state.drafter.inner)
    entries = np.roll(corpus.ring, -corpus.start)[: corpus.size]
    return [part[:-1].tolist() for part in np.split(entries, np.flatnonzero(entries < 0) + 1)[:-1]]


def test_each_finished_response_is_kept_once_and_drafted_from(make_llm, plain):
    llm = make_llm("suffix", None, block_size=4, num_gpu_blocks_override=25)
    answers = [output.token_ids for output in tiny.run(plain, PROMPTS, tiny.params(40))]
    assert [o.token_ids for o in tiny.run(llm, PROMPTS, tiny.params(40))] == answers
    assert tiny.preemptions(llm) > 0

    again = tiny.run_one(llm, PROMPTS[0], tiny.params(40))
    assert again.token_ids == answers[0]
    assert counts(again) == rounds_of(
        answers[0], lambda output: suffix_drafts(PROMPTS[0] + output, answers, 8)
    )
    assert again.speculation.tokens_per_round > 4

    # The device runs past a stop string, and knows nothing of a cancellation.
    stop = next(text for t in answers[1][12:] if (text := llm.get_tokenizer().decode(t)).isalnum())
    stopped = tiny.run_one(llm, PROMPTS[1], tiny.params(40, stop=stop))
    assert stopped.stop_reason == stop and len(stopped.token_ids) < 40
    stream = llm.stream(PROMPTS[0], tiny.params(40))
    next(stream)
    stream.close()
    tiny.engine(llm).stepper.start_over()  # As after Ctrl-C.
    assert held(llm) == [*answers, answers[0], stopped.token_ids]


def test_other_hosts_accept_the_corpus_and_predictions(make_llm):
    llm, received = make_llm("suffix", None, block_size=4, num_gpu_blocks_override=25), []
    tiny.engine(llm).runner._announce = lambda *call: received.append(
        _Unpickler(io.BytesIO(pickle.dumps(call, protocol=4))).load()
    )
    for _ in range(2):
        tiny.run_one(llm, [5], tiny.params(2, prediction=[7, 8]))
    inputs = {call[1][0].__name__: call[2][0] for call in received if call[0] == "call"}
    assert inputs["write_corpus"].size == 3
    assert inputs["write_sequence"].prediction[:2].tolist() == [7, 8]


def test_the_keys_size_the_plan(target, caplog):
    def plan(**keys):
        keys = {f"suffix_decoding_{key}": value for key, value in keys.items()}
        keywords = {"model": target, "speculative_config": {"method": "suffix", **keys}}
        return make_plan(EngineConfig.from_keywords(keywords))

    usual, small = plan(min_token_prob=0.2), plan(max_tree_depth=3, corpus_tokens=1000)
    assert caplog.text.count("suffix_decoding_min_token_prob has no meaning") == 1
    assert (usual.settings.num_drafts, small.settings.num_drafts) == (8, 3)
    sizes = [p.memory.parts["drafter cache"] for p in (usual, small, plan(max_cached_requests=0))]
    assert sizes == [4 * 2**20 + 8, 4008, 0]
    assert plan(max_cached_requests=2).drafting.drafter.max_responses == 2
    assert usual.drafting.suspects is None
