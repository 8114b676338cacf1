"""The modules that architectures are built from.

They are constructed without values: each parameter starts as a shape, a dtype and axis names. A
model can therefore be checked, measured and compiled before any weight is read.
"""

from jspec.layers.attention import Attention
from jspec.layers.block import Block, CacheLayout
from jspec.layers.linear import Embedding, Linear
from jspec.layers.mlp import MLP, GatedMLP
from jspec.layers.norm import LayerNorm, RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.transformer_layer import TransformerLayer
from jspec.layers.weight import Placement, Weight

__all__ = [
    "MLP",
    "Attention",
    "Block",
    "CacheLayout",
    "Embedding",
    "GatedMLP",
    "LayerNorm",
    "Linear",
    "Placement",
    "RMSNorm",
    "Rope",
    "TransformerLayer",
    "Weight",
]
