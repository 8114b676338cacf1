"""Whole sampled sequences against their exactly computed probabilities."""

import itertools
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import chisquare

from jspec import LLM, SamplingParams
from jspec.api.config import EngineConfig
from jspec.api.outputs import Speculation
from jspec.drafters.translated import TranslatedDraftModel
from jspec.engine.draft_control import Budget, Choice, DraftControl
from jspec.engine.draft_lengths import DraftLengths
from jspec.pallas_kernels import acceptance
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from jspec.sampling import sampler
from jspec.scheduler.scheduler import Scheduler
from tests import learned, tiny
from tests.decode.exact import next_probs

VOCAB, LENGTH, SAMPLES = 5, 5, 6500
PROMPT = [1, 2, 3, 1, 2]
SMALL = {"vocab_size": VOCAB, "num_hidden_layers": 1}
OPTIONS = {"temperature": 1.6, "top_k": 4, "top_p": 0.93, "frequency_penalty": 0.5}
LEVEL = 1e-3
CUT = 0.25


@pytest.fixture(scope="module")
def exact(checkpoint):
    """The probability of every output, which may end early at the end token."""
    params = SamplingParams(**OPTIONS)
    outputs = list(itertools.product(range(VOCAB), repeat=LENGTH))
    logits = tiny.Oracle(checkpoint(**SMALL)).logits([[*PROMPT, *output] for output in outputs])
    probs = {}
    for output, rows in zip(outputs, logits[:, len(PROMPT) - 1 :], strict=True):
        output = output[: output.index(tiny.EOS) + 1] if tiny.EOS in output else output
        if output not in probs:
            steps = (
                next_probs(rows[i], PROMPT, output[:i], params)[t] for i, t in enumerate(output)
            )
            probs[output] = np.prod(list(steps))
    assert sum(probs.values()) == pytest.approx(1)
    return probs


@pytest.fixture
def p_value(checkpoint, exact, monkeypatch):
    for limit in "MAX_BIASED_TOKENS", "MAX_STOP_TOKENS":  # Their padding would be most of the work.
        monkeypatch.setattr(f"jspec.executor.sampling_inputs.{limit}", 1)

    def measure(seed=None, slots=250, **speculative):
        drafter = {"model": checkpoint(**SMALL, noise=0.6), "num_speculative_tokens": 3}
        llm = LLM(
            checkpoint(**SMALL),
            skip_tokenizer_init=True,
            max_model_len=16,
            max_num_seqs=slots,
            speculative_config=drafter | speculative,
        )
        params = SamplingParams(n=SAMPLES, max_tokens=LENGTH, seed=seed, **OPTIONS)
        [result] = llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        total = sum((output.speculation for output in result.outputs), Speculation())
        measure.speculation = total
        assert min(total.accepted, total.drafted - total.accepted) > 1000

        counts = Counter(tuple(output.token_ids) for output in result.outputs)
        if not all(exact[output] for output in counts):
            return 0.0
        common = [output for output in exact if exact[output] * SAMPLES >= 8]
        assert len(common) > 30
        observed, expected = [counts[o] for o in common], [exact[o] * SAMPLES for o in common]
        return chisquare(*([*cells, SAMPLES - sum(cells)] for cells in (observed, expected))).pvalue

    return measure


@pytest.mark.parametrize(
    "options",
    [
        {"rejection_sample_method": "block"},
        {"rejection_sample_method": "standard"},
        {"seed": 7},
        {"draft_sample_method": "greedy"},
        # test_lookup_distribution.py has lookup beside other drafts.
        tiny.extended({"model": "ngram", "prompt_lookup_min": 1, "prompt_lookup_max": 2}),
    ],
    ids=["block", "standard", "seeded", "greedy-drafts", "ngram"],
)
def test_sequences_follow_the_targets_distribution(p_value, options):
    assert p_value(**options) > LEVEL


@pytest.mark.parametrize(
    "name",
    [
        *map(tiny.slow, ["eagle3", "dflash2"]),
        *map(tiny.extended, ["eagle", "dflash", "medusa-truncated"]),
    ],
)
def test_so_do_those_of_learned_drafters(p_value, checkpoint, tmp_path, name):
    assert p_value(model=learned.save(tmp_path, name, checkpoint(**SMALL))) > LEVEL


@pytest.mark.parametrize("rule", [tiny.slow("block"), tiny.extended("standard")])
def test_so_do_those_whose_drafts_dspark_cuts_short(p_value, checkpoint, tmp_path, rule):
    folder = learned.save(tmp_path, "dspark-rnn", checkpoint(**SMALL))
    assert p_value(model=folder, confidence_threshold=CUT, rejection_sample_method=rule) > LEVEL
    # The first round of every sample has room for three drafts.
    first, _, third = p_value.speculation.drafted_by_position
    assert 0 < third < SAMPLES < first


@pytest.mark.slow
def test_so_do_those_of_a_drafter_with_another_vocabulary(p_value, checkpoint):
    """Two of the target's tokens are the same to it, and it cannot draft one of them."""
    keywords = {"model": checkpoint(**SMALL, noise=0.6), "skip_tokenizer_init": True}
    model = load_weights(make_plan(EngineConfig.from_keywords(keywords))).target
    own_tokens, shared = np.array([0, 2, 1, 4, 4]), np.array([1, 1, 1, 0, 1], bool)
    assert p_value(model=TranslatedDraftModel(model, 16, own_tokens, shared)) > LEVEL


@pytest.fixture
def between_chains(monkeypatch):
    """Rounds take turns to verify a tree, and a chain by its probabilities."""
    turns, decoding = itertools.cycle([Budget(3, 4), Budget(3)]), Scheduler.decoding
    monkeypatch.setattr(EngineConfig, "couples_samples", False)
    # A pass that prefills would take a chain, and here nearly all do.
    monkeypatch.setattr(Scheduler, "decoding", lambda own: [] if own.lacking(1) else decoding(own))
    monkeypatch.setattr(DraftLengths, "allowed", lambda *_: (Budget(3), Budget(3, 4)))
    monkeypatch.setattr(DraftControl, "choose", lambda *_, **__: Choice(next(turns), None, 1))


@pytest.mark.slow
def test_so_do_those_of_trees(p_value, between_chains):
    assert p_value(num_tree_nodes=4) > LEVEL
    assert 200 < p_value.speculation.branched < p_value.speculation.trees
    assert p_value.speculation.trees < p_value.speculation.drafted_by_position[0] - 1000


# These patch traced code. Each has its own number of slots, so no other test shares its trace.
def test_it_notices_block_verification_without_its_weights(p_value, monkeypatch):
    monkeypatch.setattr(
        acceptance,
        "_prefix_weights",
        lambda r: jnp.minimum(jnp.pad(r, ((0, 0), (1, 0)), constant_values=1), 1),
    )
    assert p_value(slots=249, rejection_sample_method="block") < LEVEL**2


@pytest.mark.slow
@pytest.mark.extended
def test_it_notices_resampling_from_the_target_instead_of_the_residual(p_value, monkeypatch):
    subtract = acceptance.scores._subtract
    monkeypatch.setattr(
        acceptance.scores, "_subtract", lambda ours, probs, rest: subtract(ours, 0 * probs, rest)
    )
    assert p_value(slots=248, rejection_sample_method="standard") < LEVEL**2


@pytest.mark.slow
@pytest.mark.extended
def test_it_notices_seeded_noise_that_ignores_the_position(p_value, monkeypatch):
    keys = sampler.Sampler._keys
    monkeypatch.setattr(sampler.Sampler, "_keys", lambda own, use, steps: keys(own, use, 0 * steps))
    assert p_value(slots=247, seed=7) < LEVEL**2
