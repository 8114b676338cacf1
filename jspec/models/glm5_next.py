"""GLM-5.3-Flash: Kimi's delta attention beside sparse latent attention, over several streams."""

import functools
import re
from typing import Any

from jaxtyping import Array, Float

from jspec.layers import (
    Activation,
    Clamped,
    HyperLayer,
    Indexer,
    KimiDeltaAttention,
    Mixer,
    Placement,
    PoolingIndexer,
    TransformerLayer,
)
from jspec.models._deepseek_v4_layers import make_manifold
from jspec.models._model import Config
from jspec.models._stored import Source
from jspec.models.glm_moe_dsa import GLMSparse, indexer_sizes
from jspec.utils.errors import SetupError

_RECURRENT = "linear_attention"


class GLM5Next(GLMSparse):
    renamed = HyperLayer.renamed | {"_conv1d": "_conv1d.weight"}
    routing = GLMSparse.routing | {"index_kpool_always_select_tail": True, "mhc": True}

    def __init__(self, config: Config, place: Placement) -> None:
        super().__init__(config, place)
        self.streams = config.hc_mult

    def make_layer(self, config: Config, place: Placement, index: int) -> TransformerLayer:
        if index == config.num_hidden_layers:  # The MTP head has one stream.
            return super().make_layer(config, place, index)
        mixer, mlp = self.make_mixer(config, place, index), self.make_mlp(config, place, index)
        norm = functools.partial(self.make_norm, config, place)
        return HyperLayer(mixer, mlp, norm, make_manifold(config), place)

    def make_mixer(self, config: Config, place: Placement, index: int) -> Mixer:
        if config.layer_types[index : index + 1] != [_RECURRENT]:
            return super().make_mixer(config, place, index)
        return KimiDeltaAttention(
            place,
            embed=config.hidden_size,
            heads=config.linear_num_heads,
            dim=config.linear_head_dim,
            floor=config.linear_lower_bound,
            taps=config.linear_conv_kernel_dim,
            activation=config.hidden_act,
            eps=config.rms_norm_eps,
        )

    def make_rope(self, config: Config, head_dim: int, index: int) -> None:
        return None

    def make_activation(self, config: Config) -> Activation:
        return Clamped(config.hidden_act, config.swiglu_limit)

    def reusing(self, config: Config) -> list[bool]:
        kinds = config.layer_types
        shared = [
            k != _RECURRENT and config.indexer_types[i] == "shared" for i, k in enumerate(kinds)
        ]
        if any(
            own and k == _RECURRENT for own, k in zip(shared, [_RECURRENT, *kinds], strict=False)
        ):
            raise SetupError(
                "A layer whose indexer_types is 'shared' must follow one of attention. Correct "
                "config.json."
            )
        return shared

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        return super().attention_options(config, place, index) | {"eps": config.rms_norm_eps}

    def make_indexer(self, config: Config, place: Placement) -> Indexer:
        return PoolingIndexer(place, group=config.index_kpool, **indexer_sizes(config))

    def leave(
        self, x: Float[Array, "rows width streams*embed"]
    ) -> Float[Array, "rows width embed"]:
        return super().leave(self.merge(x))

    def sources(self, parameter: str, outputs: int) -> list[Source]:
        """A model of transformers has names of its own, and one convolution in place of three."""
        stored, name = super().sources(parameter, outputs), self.checkpoint_prefix + parameter
        if match := re.fullmatch(r"(.*)([qkv])_conv1d", name):
            whole = Source(f"{match[1]}conv1d.weight")
            return [*stored, whole.part("qkv".index(match[2]), 3, outputs)]
        name = re.sub(r"(f_[ab]_proj|dt_bias|A_log)", r"forget_gate.\1", name)
        return [*stored, Source(name)] if re.search(r"_hc\.|forget_gate", name) else stored


ARCHITECTURE = GLM5Next
