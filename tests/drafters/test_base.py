"""What a drafter of the user's own is shown."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jspec import Drafter, Proposal, SetupError
from tests import tiny
from tests.scripted import Scripted


class Notebook(Scripted):
    """Writes down everything that it observes, by position."""

    taps = (1, 0)

    def init_state(self, layout):
        return super().init_state(layout), jnp.zeros((tiny.CONTEXT, 3 * 32 + 2))

    def observe(self, state, seen):
        block = seen.block
        ids = jnp.stack([block.tokens, seen.next_tokens], -1)
        real = block.positions < (block.starts + block.counts)[:, None]
        notes = state[1].at[jnp.where(real, block.positions, tiny.CONTEXT)]
        entries = jnp.concatenate([*seen.taps, seen.hidden, ids], -1)
        return super().observe(state[0], seen), notes.set(entries, mode="drop")

    def propose(self, state, context):
        return super().propose(state[0], context)[0], state


def test_observe_sees_every_committed_position_with_its_hidden_states(make_llm, oracle):
    prompt = tiny.prompt(40)
    tokens = prompt + oracle.greedy(prompt, 20)
    llm = make_llm(Notebook(tokens, [2, 0, 4]), max_num_batched_tokens=32)
    assert tiny.run_one(llm, prompt, tiny.params()).speculation.accepted > 5

    notes = np.asarray(tiny.engine(llm).runner._state.drafter.inner[1])
    with torch.no_grad():
        states = oracle.model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
    expected = np.column_stack([*(states[i][0] for i in (1, 0, 2)), tokens[:-1], tokens[1:]])
    np.testing.assert_allclose(notes[:59], expected, atol=1e-4)
    assert not notes[59:].any()


def test_a_drafter_can_borrow_the_targets_embedding_and_head(make_llm, plain):
    class Shortcut(Drafter):
        def propose(self, state, context):
            target, drafts = context.target, jnp.zeros((len(context.lengths), 1), int)
            logits = target.logits(target.embed(context.last_tokens(1)[:, 0]))
            token, probs = context.sample(logits, drafts, 0)
            return Proposal(token[:, None], probs=probs[:, None]), state

    params = tiny.params(60, temperature=3, seed=0)
    output = tiny.run_one(make_llm(Shortcut(), 1), [3, 4], params)
    assert output.token_ids == tiny.run_one(plain, [3, 4], params).token_ids
    assert output.speculation.accepted > 5


def test_a_tap_past_the_last_layer_is_refused(make_llm):
    drafter = Scripted([1])
    drafter.taps = (3,)
    with pytest.raises(SetupError, match=r"taps layers \[3\], but the target has 2"):
        make_llm(drafter)


def test_the_manuals_example_drafts(make_llm, plain):
    manual, names = (tiny.CONFIGS.parents[1] / "docs" / "architecture.md").read_text(), {}
    exec(manual.split("# echo.py")[1].split("```")[0], names)
    params = tiny.params(logit_bias={5: 20, 6: 20})
    output = tiny.run_one(make_llm(names["Echo"]()), [5], params)
    assert output.token_ids == tiny.run_one(plain, [5], params).token_ids
    assert output.speculation.accepted > 0
