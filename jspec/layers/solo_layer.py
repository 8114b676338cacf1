"""A layer of one block, for models in which mixers and feed-forward blocks do not come in pairs."""

from jaxtyping import PyTree

from jspec.layers.block import AnyBlock, CacheLayout, LayerOutput
from jspec.layers.norm import RMSNorm, for_kernels
from jspec.layers.transformer_layer import FeedForward, Mixer, Stream, TransformerLayer
from jspec.pallas_kernels import add_and_norm


class MixerLayer(TransformerLayer):
    def __init__(self, mixer: Mixer, norm: RMSNorm) -> None:
        self.self_attn, self.input_layernorm, self.pre_norm = mixer, norm, True

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: PyTree
    ) -> tuple[Stream, LayerOutput]:
        x, normed = add_and_norm(x, update, for_kernels(self.input_layernorm), block.kernels)
        return x, self.self_attn(normed, block, cache)


class FeedForwardLayer(TransformerLayer):
    def __init__(self, mlp: FeedForward, norm: RMSNorm) -> None:
        self.mlp, self.input_layernorm, self.pre_norm = mlp, norm, True

    def init_cache(self, layout: CacheLayout) -> None:
        return None

    def deferring(
        self, x: Stream, update: Stream | None, block: AnyBlock, cache: None
    ) -> tuple[Stream, LayerOutput]:
        x, normed = add_and_norm(x, update, for_kernels(self.input_layernorm), block.kernels)
        return x, LayerOutput(self.mlp(normed, block), cache)
