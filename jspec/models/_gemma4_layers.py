"""The parts of a Gemma 4 layer that Gemma 3 does not have."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, PyTree

from jspec.layers import (
    Activation,
    AnyBlock,
    Attention,
    Block,
    Experts,
    FeedForward,
    Fusion,
    LayerOutput,
    Linear,
    Mixer,
    MoE,
    Placement,
    RMSNorm,
    Router,
)
from jspec.layers.norm import unit_rms
from jspec.layers.transformer_layer import Stream
from jspec.models._model import Config
from jspec.models.gemma2 import SandwichLayer
from jspec.pallas_kernels import KVPages, Routes

MakeNorm = Callable[[], RMSNorm]


class NormedValueAttention(Attention):
    """Each head's value is normalised, with no gain. It may come from the key's projection."""

    def __init__(
        self, place: Placement, *, eps: float, keys_as_values: bool, **options: Any
    ) -> None:
        super().__init__(place, **options)
        self.eps = eps
        if keys_as_values:
            del self.v_proj
            self.projections = Fusion("q_proj", "k_proj")

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        parts = self.projections(self, x)
        values = unit_rms(parts[-1].reshape(*x.shape[:2], -1, self.head_dim), self.eps)
        return jnp.concatenate([*parts[:2], values.reshape(parts[-1].shape)], -1)


class BorrowingAttention(Attention):
    """It has only queries, and reads the keys and values that another layer has cached."""

    def __init__(self, place: Placement, **options: Any) -> None:
        super().__init__(place, **options)
        del self.k_proj, self.v_proj, self.projections
        self.k_norm = None

    def _project(self, x: Float[Array, "rows width inputs"]) -> Float[Array, "rows width outputs"]:
        return self.q_proj(x)

    def _queries(self, projected: Array, positions: Array) -> Array:
        assert self.rope is not None and self.q_norm is not None
        queries = self.q_norm(projected.reshape(*projected.shape[:2], -1, self.head_dim))
        return self.rope(queries, positions).astype(self.place.dtype)

    def _attend(self, projected: Array, block: Block, pages: KVPages) -> tuple[Array, KVPages]:
        return self._read(self._queries(projected, block.positions), block, pages), pages


class _ScaledRouter(Router):
    """Each expert's share is multiplied by a learned gain."""

    def __init__(self, place: Placement, *, experts: int, **options: Any) -> None:
        super().__init__(place, experts=experts, **options)
        self.per_expert_scale = place.exact.weight((experts,), (None,))

    def route(self, x: Float[Array, "tokens embed"], real: Bool[Array, " tokens"]) -> Routes:
        routes, split = super().route(x, real), self.place.split
        held = self.per_expert_scale.get_value().reshape(split.ways("experts"), -1)
        gains = held[split.index("experts")].at[routes.chosen].get(mode="clip")
        return routes._replace(shares=routes.shares * gains)


class SideExperts(nnx.Module):
    """Experts that run beside the dense MLP. Each of the two results has a norm of its own."""

    def __init__(self, config: Config, place: Placement, norm: MakeNorm) -> None:
        embed, count = config.hidden_size, config.num_experts
        self.moe = MoE(
            _ScaledRouter(place, embed=embed, experts=count, choices=config.top_k_experts),
            Experts(
                place,
                count=count,
                embed=embed,
                hidden=config.moe_intermediate_size,
                activation=Activation(config.hidden_activation),
            ),
        )
        self.router_norm, self.pre_feedforward_layernorm_2 = norm(), norm()
        self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = norm(), norm()

    def __call__(self, x: Stream, dense: Stream, block: AnyBlock) -> Stream:
        routed_by = self.router_norm(x) * x.shape[-1] ** -0.5
        sparse = self.moe(self.pre_feedforward_layernorm_2(x), block, routed_by)
        return self.post_feedforward_layernorm_1(dense) + self.post_feedforward_layernorm_2(sparse)


class InputGate(nnx.Module):
    """Lets in as much of the layer's own embedding of each token as the stream asks for."""

    def __init__(self, config: Config, place: Placement, norm: MakeNorm) -> None:
        embed, size = config.hidden_size, config.hidden_size_per_layer_input
        self.per_layer_input_gate = Linear((size, embed), (None, "embed"), place)
        self.per_layer_projection = Linear((embed, size), ("embed", None), place)
        self.post_per_layer_input_norm = norm()
        self.activation = Activation(config.hidden_activation)
        self.widest = config.num_hidden_layers * size // 2  # Every layer's are made at once.

    def __call__(self, x: Stream, block: AnyBlock) -> Stream:
        assert block.layer_input is not None
        gated = self.activation.gated(self.per_layer_input_gate(x), block.layer_input)
        return self.post_per_layer_input_norm(self.per_layer_projection(gated, jnp.float32))


class Gemma4Layer(SandwichLayer):
    def __init__(
        self, config: Config, place: Placement, mixer: Mixer, mlp: FeedForward, norm: MakeNorm
    ) -> None:
        super().__init__(mixer, mlp, norm)
        has_experts = getattr(config, "enable_moe_block", False)
        has_input = getattr(config, "hidden_size_per_layer_input", 0)
        self.side = SideExperts(config, place, norm) if has_experts else None
        self.inlet = InputGate(config, place, norm) if has_input else None
        self.layer_scalar = place.exact.weight((1,), (None,))

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        x, output = super().deferring(x, update, block, cache)
        last, gain = output.x, self.layer_scalar.get_value()[0]
        if self.inlet is not None:
            x += last
            last = self.inlet(x, block)
        return x * gain, output._replace(x=last * gain)

    def feed_forward(self, x: Stream, normed: Stream, block: AnyBlock) -> Stream:
        dense = self.mlp(normed, block)
        return dense if self.side is None else self.side(x, dense, block)
