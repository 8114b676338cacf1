"""gpt-oss: experts with biases, attention sinks, and a sliding window in every other layer."""

import re
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jspec.layers import Activation, Experts, FeedForward, MoE, Placement, Router
from jspec.models._model import Config
from jspec.models._stored import Source
from jspec.models.llama import Llama


@dataclass(frozen=True)
class ClampedSwiGLU(Activation):
    limit: float
    sharpness: float

    def gated(
        self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]
    ) -> Float[Array, "*shape"]:
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return (up + 1) * gate * jax.nn.sigmoid(self.sharpness * gate)


class GptOss(Llama):
    renamed = {"mlp.gate.": "mlp.router."}

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return super().attention_options(config, place, index) | {"sinks": True}

    def make_mlp(self, config: Config, place: Placement, index: int) -> FeedForward:
        embed, count = config.hidden_size, config.num_local_experts
        limit, sharpness = (
            getattr(config, "swiglu_limit", 7),
            getattr(config, "swiglu_alpha", 1.702),
        )
        return MoE(
            Router(
                place, embed=embed, experts=count, choices=config.num_experts_per_tok, bias=True
            ),
            Experts(
                place,
                count=count,
                embed=embed,
                hidden=config.intermediate_size,
                activation=ClampedSwiGLU("silu", limit, sharpness),
                bias=True,
            ),
        )

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """All experts share a tensor, in which the outputs of gate and up alternate."""
        match = re.fullmatch(r"(.*\.experts\.)(gate|up|down)_proj\.(weight|bias)", parameter)
        if not match:
            return super().sources(parameter, outputs)
        experts, projection, kind = match.groups()
        name = experts + ("down_proj" if projection == "down" else "gate_up_proj")
        source = Source(self.tensor_name(name + "_bias" * (kind == "bias")), kind == "weight")
        if projection == "down":
            return [source]
        return [source._replace(rows=slice(int(projection == "up"), None, 2), total=2 * outputs)]


ARCHITECTURE = GptOss
