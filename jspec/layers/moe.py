"""A mixture of experts, whose cost follows the experts chosen and not the number present."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jspec.layers.block import AnyBlock
from jspec.layers.fusion import Fusion
from jspec.layers.linear import Linear, as_ordered
from jspec.layers.mlp import MLP, Activation
from jspec.layers.router import HashRouter, Router
from jspec.layers.weight import Placement, Weight
from jspec.pallas_kernels import Routes, grouped_matmul, take
from jspec.sharding import Axes


class StackedLinear(nnx.Module):
    """A matrix for each expert. Results are partial, as in `Linear.partial`."""

    def __init__(
        self, shape: tuple[int, int, int], axes: Axes, place: Placement, *, bias: bool
    ) -> None:
        self.weight = place.weight(shape, axes, indexed=True, packable=True)
        self.bias = place.weight(shape[:2], axes[:2], indexed=True) if bias else None
        self.place, self.inputs = place, axes[2]

    def __call__(
        self, x: Float[Array, "tokens one_or_choices inputs"], routes: Routes
    ) -> Float[Array, "tokens choices outputs"]:
        return self.multiply(self.weight, self.bias, x, routes)

    def multiply(
        self,
        weight: Weight,
        bias: Weight | None,
        x: Float[Array, "tokens one_or_choices inputs"],
        routes: Routes,
    ) -> Float[Array, "tokens choices outputs"]:
        """With these parameters, which may be a `Fusion`'s."""
        x, (chosen, _, groups) = x.astype(self.place.dtype), routes
        x, matrices = as_ordered(x, weight.get_value(), self.place.split, self.inputs, chosen)
        y = grouped_matmul(x, matrices, groups, chosen.shape[1], self.place.kernels)
        if bias is None:
            return y
        return y + take(bias.get_value(), chosen) * (self.place.split.index(self.inputs) == 0)


class Experts(nnx.Module):
    def __init__(
        self,
        place: Placement,
        *,
        count: int,
        embed: int,
        hidden: int,
        activation: Activation,
        bias: bool = False,
        gated: bool = True,
    ) -> None:
        inward = (count, hidden, embed), ("experts", "expert_mlp", "embed"), place
        self.gate_proj = StackedLinear(*inward, bias=bias) if gated else None
        self.up_proj = StackedLinear(*inward, bias=bias)
        self.gate_and_up = Fusion("gate_proj", "up_proj") if gated else None
        self.down_proj = StackedLinear(
            (count, embed, hidden), ("experts", "embed", "expert_mlp"), place, bias=bias
        )
        self.count, self.activation, self.place = count, activation, place
        self.widest = max(embed, 2 * hidden // place.split.ways("expert_mlp"))

    def __call__(
        self, x: Float[Array, "tokens embed"], routes: Routes
    ) -> Float[Array, "tokens embed"]:
        """This device's term of the weighted sum: zero for an expert that it has nothing of."""
        if self.gate_and_up is None:
            hidden = self.activation(self.up_proj(x[:, None], routes))
        else:
            hidden = self.activation.gated(*self.gate_and_up(self, x[:, None], routes))
        outputs = self.down_proj(hidden, routes)
        held = routes.chosen < self.count // self.place.split.ways("experts")
        return (jnp.where(held[..., None], outputs, 0) * routes.shares[..., None]).sum(1)


class MoE(nnx.Module):
    """Every token also passes through the `shared` expert, if any, weighed by its own gate."""

    def __init__(
        self,
        router: Router,
        experts: Experts,
        shared: MLP | None = None,
        shared_gate: Linear | None = None,
    ) -> None:
        self.gate, self.experts = router, experts
        self.shared_expert, self.shared_expert_gate = shared, shared_gate
        split = experts.place.split
        replicas = split.ways("experts") // split.ways() if split.pooled else 1
        self.widest = replicas * router.choices * experts.widest // 2

    @jax.named_scope("experts")
    def __call__(
        self,
        x: Float[Array, "rows width embed"],
        block: AnyBlock,
        routed_by: Float[Array, "rows width embed"] | None = None,
    ) -> Float[Array, "rows width embed"]:
        """The router reads `routed_by`, if that is not what the experts read."""
        tokens, place = x.reshape(-1, x.shape[-1]), self.experts.place
        voters = tokens if routed_by is None else routed_by.reshape(tokens.shape)
        routes, split = self._choose(voters, block), place.split
        y = self._routed(x, routes)
        if self.shared_expert is not None:
            shared = self.shared_expert.down_proj.partial(self.shared_expert.hidden(x))
            if self.shared_expert_gate is not None:
                shared *= jax.nn.sigmoid(self.shared_expert_gate(x, jnp.float32))
            y += shared
        return split.sum(y)

    def _choose(self, voters: Float[Array, "tokens embed"], block: AnyBlock) -> Routes:
        if isinstance(self.gate, HashRouter):
            return self.gate.look_up(voters, block.tokens.ravel(), block.real.ravel())
        return self.gate.route(voters, block.real.ravel())

    def _routed(
        self, x: Float[Array, "rows width size"], routes: Routes
    ) -> Float[Array, "rows width size"]:
        """This device's term of what the chosen experts make of `x`."""
        place = self.experts.place
        tokens = place.split.pool(x.reshape(-1, x.shape[-1]).astype(place.dtype))
        return place.split.unpool(self.experts(tokens, routes)).reshape(x.shape)


class LatentMoE(MoE):
    """Its experts work on a projection of the input, of the size `latent`."""

    def __init__(
        self, router: Router, experts: Experts, shared: MLP, *, embed: int, latent: int
    ) -> None:
        super().__init__(router, experts, shared)
        self.fc1_latent_proj = Linear((latent, embed), (None, "embed"), experts.place)
        self.fc2_latent_proj = Linear((embed, latent), ("embed", None), experts.place)

    def _routed(
        self, x: Float[Array, "rows width embed"], routes: Routes
    ) -> Float[Array, "rows width embed"]:
        return self.fc2_latent_proj.partial(super()._routed(self.fc1_latent_proj(x), routes))
