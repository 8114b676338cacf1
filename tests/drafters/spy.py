"""Records the logits that a drafter samples from, and makes some of its drafts right."""

import jax
import jax.numpy as jnp
import numpy as np

from jspec import DraftContext
from tests import tiny

# With these sizes, prompts take several passes of prefill, and a slot is reused after preemption.
PROMPTS = [tiny.prompt(70), [5], tiny.prompt(20)]
SIZES = {
    "max_num_seqs": 2,
    "max_num_batched_tokens": 64,
    "block_size": 5,
    "num_gpu_blocks_override": 20,
}


def draft_logits(make_llm, monkeypatch, texts, at_least=50, shortest=1):
    """Each verified draft's text, earlier drafts and logits, where `texts` continue `PROMPTS`."""
    truths, seen = jnp.array([np.resize(text, 2 * tiny.CONTEXT) for text in texts]), []

    def steer(context, logits, drafts, step):
        """A random drafter is never right. This one is, for `length % 5` drafts."""
        text = context.tokens(np.arange(context.max_length)[None])
        arrays = text, context.lengths, context.limits, drafts, logits
        jax.debug.callback(lambda *values: seen.append(jax.device_get(values)), step, *arrays)
        truth = truths[(text[:, :1] == truths[None, :, 0]).argmax(1), context.lengths + step]
        return jnp.where(step < context.lengths % 5, truth, (truth + 1) % tiny.VOCAB), None

    monkeypatch.setattr(DraftContext, "sample", steer)
    llm = make_llm(**SIZES)
    outputs = tiny.run(llm, PROMPTS, tiny.params())
    jax.effects_barrier()
    assert [output.token_ids for output in outputs] == [text[-20:] for text in texts]
    assert all(0 < o.speculation.accepted < o.speculation.drafted for o in outputs)
    assert tiny.preemptions(llm) > 0

    records = [
        (text[:length].tolist(), drafts[:step].tolist(), logits)
        for step, *rows in seen
        for text, length, limit, drafts, logits in zip(*rows, strict=True)
        if step < limit and length > shortest
    ]
    assert len(records) > at_least
    return records, outputs
