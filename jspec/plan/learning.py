"""Whether a drafter can keep learning, the sizes in which it does, and the memory that takes."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp

from jspec.api.config import EngineConfig
from jspec.convert.drafters.writing import check_folder
from jspec.decode.tape import TapeLayout
from jspec.layers import Weight
from jspec.loader.weight_mapping import parameters
from jspec.methods.base import DrafterPlan
from jspec.methods.learned import FROZEN
from jspec.models import Model
from jspec.pallas_kernels import storage_dtype
from jspec.utils.console import notice
from jspec.utils.errors import SetupError
from jspec.utils.problems import as_setup_error

ONE_HOST = "A drafter learns on the devices of one host. Leave out learning_share."
_CLIPS = 32
# The positions in a clip, and the drafts in a step. Requests wait while a step runs.
_SIZES, _SIZES_ON_CPU = (1024, 1024), (256, 512)
_LEAST_ANCHORS = 32


class Learning(NamedTuple):
    tape: TapeLayout
    row: int
    """The positions that a step reads, from several clips."""
    anchors: int
    """At how many of them it drafts."""
    size: int
    """Bytes on each device."""


def learnt_parameters(student: Any) -> dict[str, Weight]:
    return {name: weight for name, weight in parameters(student).items() if name not in FROZEN}


def plan_learning(
    config: EngineConfig,
    platform: str,
    target: Model,
    drafting: DrafterPlan,
    drafts: int,
    context: int,
) -> Learning | None:
    if not (config.speculative_config and config.speculative_config.learning_share):
        return None
    _check(config, drafting)
    student: Any = drafting.student
    longest, in_a_step = _SIZES_ON_CPU if platform == "cpu" else _SIZES
    length = min(longest, context, student.window or longest)  # Training has no sliding window.
    dtype = storage_dtype(jnp.bfloat16, platform)
    tape = TapeLayout(_CLIPS, length, len(student.taps) + 1, target.hidden_size, dtype)
    row = min(2 * longest, 8 * max(length, _LEAST_ANCHORS))
    anchors = min(max(in_a_step // drafts, _LEAST_ANCHORS), row // 4)
    return Learning(tape, row, anchors, _size(student, tape, row, anchors, drafts))


def _check(config: EngineConfig, drafting: DrafterPlan) -> None:
    speculative, weights = config.speculative_config, drafting.weights
    assert speculative is not None
    if drafting.student is None or weights is None:
        raise SetupError(
            "learning_share needs a drafter of a kind that `jspec train` makes: EAGLE-3, DFlash "
            f"or DSpark. This one is {drafting.description}. Use such a drafter, or leave it out."
        )
    if weights.quantization:
        raise SetupError(
            f"A quantised drafter cannot learn, and this one is {weights.quantization}. Use it at "
            "full precision, or leave out learning_share."
        )
    if config.nnodes > 1:
        raise SetupError(ONE_HOST)
    if speculative.learning_folder is not None:
        with as_setup_error():
            check_folder(speculative.learning_folder, weights.checkpoint)
    if config.seed is not None and speculative.rejection_sample_method:
        notice(
            "With rejection_sample_method, samples depend on what the drafter has learnt, so the "
            "LLM's seed will not repeat them. Leave that key out, or give each request a seed."
        )


def _size(student: Any, tape: TapeLayout, row: int, anchors: int, drafts: int) -> int:
    """An estimate, from above. All but the tape is counted in float32."""
    likes = [weight.get_value() for weight in learnt_parameters(student).values()]
    shapes = [like.sharding.shard_shape(like.shape) for like in likes]
    # Values and two moments are kept. A step adds gradients, updates and the next weights.
    values = 6 * sum(map(math.prod, shapes))
    queries = anchors * getattr(student, "block_size", drafts)
    queries += row * (not hasattr(student, "block_size"))  # EAGLE-3 also runs on the row itself.
    attention, mlp = student.layers[0].self_attn, student.layers[0].mlp
    heads = attention.o_proj.weight.stored_shape[1] // attention.head_dim // student.split.ways()
    inner = mlp.down_proj.weight.stored_shape[1] // student.split.ways()
    layers = len(student.layers) * queries * (5 * heads * row + 6 * inner + 16 * tape.embed)
    logits = anchors * drafts * (student.vocab_size + 6 * student.draft_vocab_size)
    states = 4 * row * tape.states * tape.embed
    return 2 * math.prod(tape[:-1]) + 4 * (values + layers + logits + states)
