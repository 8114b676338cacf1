"""The modules that architectures are built from.

They are constructed without values: each parameter starts as a shape, a dtype and axis names. A
model can therefore be checked, measured and compiled before any weight is read. For that, a module
whose activations per token are wider than any of its weights gives their size as `widest`,
scaled so that four copies cover all that is live at once.
"""

from jspec.layers.attention import Attention, BlockAttention
from jspec.layers.block import AnyBlock, Block, CacheLayout, LayerOutput, PackedBlock
from jspec.layers.delta_net import GatedDeltaNet, KimiDeltaAttention
from jspec.layers.fusion import Fusion
from jspec.layers.hyper_connections import HyperHead, HyperLayer, Manifold
from jspec.layers.indexer import Indexer, PoolingIndexer
from jspec.layers.joint_norm import JointNormAttention
from jspec.layers.latent_attention import LatentAttention
from jspec.layers.linear import Embedding, Linear
from jspec.layers.mamba import Mamba2
from jspec.layers.mlp import MLP, Activation, Clamped, GatedMLP
from jspec.layers.moe import Experts, LatentMoE, MoE
from jspec.layers.norm import LayerNorm, RMSNorm
from jspec.layers.rope import Rope
from jspec.layers.router import GroupedRouter, Router
from jspec.layers.solo_layer import FeedForwardLayer, MixerLayer
from jspec.layers.transformer_layer import FeedForward, Mixer, TransformerLayer
from jspec.layers.weight import Indivisible, Placement, Weight
from jspec.pallas_kernels import Recurrence

__all__ = [
    "MLP",
    "Activation",
    "AnyBlock",
    "Attention",
    "Block",
    "BlockAttention",
    "CacheLayout",
    "Clamped",
    "Embedding",
    "Experts",
    "FeedForward",
    "FeedForwardLayer",
    "Fusion",
    "GatedDeltaNet",
    "GatedMLP",
    "GroupedRouter",
    "HyperHead",
    "HyperLayer",
    "Indexer",
    "Indivisible",
    "JointNormAttention",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentMoE",
    "LayerNorm",
    "LayerOutput",
    "Linear",
    "Mamba2",
    "Manifold",
    "Mixer",
    "MixerLayer",
    "MoE",
    "PackedBlock",
    "Placement",
    "PoolingIndexer",
    "RMSNorm",
    "Recurrence",
    "Rope",
    "Router",
    "TransformerLayer",
    "Weight",
]
