"""Tunix's models, described as the checkpoints of transformers that compute the same."""

import functools
import inspect
import math
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array

from jspec.convert.errors import CheckpointError
from jspec.convert.memory import HeldModel, workable
from jspec.convert.peft import CONFIG
from jspec.convert.tensor import Tensor

Parameters = Mapping[str, nnx.Variable[Any]]
"""By Tunix's dotted names."""

# For each of Tunix's names, without its layer: the checkpoint's, and what its axes are. They count
# experts (e), outputs (o), inputs (i) or a kernel's taps (t), and the checkpoint has them in that
# order. Axes of one letter are merged, and the last letter stands for all further axes. An `s`
# counts separate tensors, which `{}` then names.
_NAMES = {
    r"embedder\.input_embedding": ("embed_tokens.weight", "oi"),
    r"embedder\.per_layer_input_embedding": ("embed_tokens_per_layer.weight", "oi"),
    r"embedder\.(per_layer_model_projection)\.w": (r"\1.weight", "io"),
    r"(?:embedder\.)?(per_layer_projection_norm|post_per_layer_input_norm)\.scale": (
        r"\1.weight",
        "o",
    ),
    r"(lm_head|per_layer_input_gate|per_layer_projection)\.w": (r"\1.weight", "io"),
    r"final_norm\.\w+": ("norm.weight", "o"),
    r"(\w+_layernorm|linear_attn\.norm)\.w": (r"\1.weight", "o"),
    r"pre_attention_norm\.scale": ("input_layernorm.weight", "o"),
    r"post_att\w+_norm\.scale": ("post_attention_layernorm.weight", "o"),
    r"(pre|post)_ffw_norm\.scale": (r"\1_feedforward_layernorm.weight", "o"),
    r"dense_post_ffw_norm\.scale": ("post_feedforward_layernorm_1.weight", "o"),
    r"moe_(pre|post)_ffw_norm\.scale": (r"\1_feedforward_layernorm_2.weight", "o"),
    r"skip_scale": ("layer_scalar", "o"),
    r"attn\.([qkv]_proj)\.w": (r"self_attn.\1.weight", "io"),
    r"attn\.([qk])_einsum\.w": (r"self_attn.\1_proj.weight", "oio"),
    r"attn\.q?kv_einsum\.w": ("self_attn.{}_proj.weight", "soio"),
    r"attn\.(o_proj|attn_vec_einsum)\.w": ("self_attn.o_proj.weight", "iio"),
    r"attn\.([qkv])_bias": (r"self_attn.\1_proj.bias", "o"),
    r"attn\._?([qk])\w*_norm\.\w+": (r"self_attn.\1_norm.weight", "o"),
    r"(linear_attn\.conv1d)\.kernel": (r"\1.weight", "tio"),
    r"(linear_attn\.(dt_bias|A_log))": (r"\1", "o"),
    r"((mlp|linear_attn)\.\w*proj\w*)\.kernel": (r"\1.weight", "io"),
    r"mlp\.router\.kernel": ("mlp.gate.weight", "io"),
    r"mlp\.(\w+_proj)": (r"mlp.experts.\1", "eio"),
    r"moe\.router_logits": ("router.proj.weight", "io"),
    r"moe\.(?:router_)?(scale|per_expert_scale)": (r"router.\1", "o"),
    r"moe\.gating_einsum": ("experts.gate_up_proj", "eooi"),
    r"moe\.linear": ("experts.down_proj", "eio"),
}
_NOT_TEXT = re.compile(r"(vision|audio)_encoder\.|embedder\.(mm|audio)_")
_OWN = "Give the rollout one of Tunix's own models, unquantised."


def parameters_of(state: Any) -> Parameters:
    """Of a model or a state, as far as they concern text. Nothing is copied."""
    found = {".".join(map(str, path)): node for path, node in nnx.iter_graph(state)}
    return {n: p for n, p in found.items() if isinstance(p, nnx.Param) and not _NOT_TEXT.match(n)}


def held_model(model: nnx.Module) -> HeldModel:
    files = {"config.json": _config(model)}
    return HeldModel.named(type(model).__name__, files, checkpoint_tensors(parameters_of(model)))


def checkpoint_tensors(parameters: Parameters) -> dict[str, Tensor]:
    """All but LoRA's. Each is rearranged on its device when it is read, and not before."""

    def view(parameter: nnx.Variable[Array], axes: str, part: int) -> Array:
        return _arranged(workable(parameter.get_value()), axes, part)

    tensors = {}
    for name, parameter in parameters.items():
        if not isinstance(parameter, nnx.LoRAParam):
            for theirs, axes, part in _places(name, parameter.shape):
                read: Any = functools.partial(view, parameter, axes, part)
                shape = _merged(parameter.shape, axes)
                tensors[theirs] = Tensor(shape, parameter.dtype, read, on_device=True)
    return tensors


def held_adapter(factors: Parameters, base: Parameters, alpha: float) -> HeldModel:
    """Qwix's LoRA as PEFT would save it. Its A is [*inputs, rank], and its B [rank, *outputs]."""
    tensors = {}
    for name in dict.fromkeys(name.rpartition("_lora_")[0] for name in factors):
        if not (name in base and {f"{name}_lora_a", f"{name}_lora_b"} <= factors.keys()):
            raise CheckpointError("The LoRA is not Qwix's. Make it with qwix.apply_lora_to_model.")
        a, b = (np.asarray(factors[f"{name}_lora_{f}"].get_value(), np.float32) for f in "ab")
        places = list(_places(name, base[name].shape))
        if not (name.startswith("layers.") and re.search(r"(?<!router)\.(w|kernel)$", name)):
            raise CheckpointError(f"jspec cannot adapt {name}. Leave it out of module_path.")
        for theirs, _, part in places:
            pair = a.reshape(-1, len(b)).T, b.reshape(len(b), len(places), -1)[:, part].T
            for letter, values in zip("AB", pair, strict=True):
                tensor = Tensor(values.shape, values.dtype, values.view)
                tensors[theirs.replace(".weight", f".lora_{letter}.weight")] = tensor
    return HeldModel.named("The LoRA", {CONFIG: {"lora_alpha": alpha}}, tensors)


def _places(name: str, shape: tuple[int, ...]) -> Iterator[tuple[str, str, int]]:
    """Each tensor in a parameter: its name, the parameter's axes, and its index along `s`."""
    layer = match[0] if (match := re.match(r"layers\.\d+\.", name)) else ""
    for pattern, (theirs, axes) in _NAMES.items():
        if match := re.fullmatch(pattern, name.removeprefix(layer)):
            for part, letter in enumerate("qkv"[-shape[0] :] if "s" in axes else " "):
                yield (
                    layer + match.expand(theirs).format(letter),
                    axes.ljust(len(shape), axes[-1]),
                    part,
                )
            return
    raise CheckpointError(f"jspec does not know the parameter {name}. {_OWN}")


def _merged(shape: tuple[int, ...], axes: str) -> tuple[int, ...]:
    sizes = list(zip(axes, shape, strict=True))
    return tuple(math.prod(n for a, n in sizes if a == kind) for kind in "eoit" if kind in axes)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _arranged(array: Array, axes: str, part: int) -> Array:
    order = sorted(range(array.ndim), key=lambda axis: "seoit".index(axes[axis]))
    return array.transpose(order).reshape(-1, *_merged(array.shape, axes))[part]


def _config(model: Any) -> dict[str, Any]:
    """config.json for what Tunix's code computes, which is what the trainer's logprobs follow."""
    modules = (kind.__module__ for kind in type(model).__mro__)
    module = next((name for name in modules if name.startswith("tunix.models.")), "..")
    if (family := module.split(".")[2]) not in _FAMILIES:
        raise CheckpointError(f"jspec does not know the model {type(model).__name__}. {_OWN}")
    own, table = model.config, model.embedder.input_embedding
    dtypes = map(np.dtype, (table.dtype, getattr(own, "dtype", table.dtype)))
    return {
        "dtype": min(dtypes, key=lambda dtype: dtype.itemsize).name,
        "vocab_size": table.shape[0],
        "hidden_size": own.embed_dim,
        "intermediate_size": own.hidden_dim,
        "num_hidden_layers": own.num_layers,
        "num_attention_heads": own.num_heads,
        "num_key_value_heads": own.num_kv_heads,
        "head_dim": own.head_dim,
        "rms_norm_eps": getattr(own, "norm_eps", 1e-6),
        "tie_word_embeddings": not hasattr(model, "lm_head"),
        "max_position_embeddings": 2**20,  # Tunix sets no limit.
        **_FAMILIES[family](model, sys.modules[module]),
    }


def _rope(base: float, factor: float = 1) -> dict[str, Any]:
    return {"rope_theta": base} | (
        {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}
    )


def _llama(model: Any, module: Any) -> dict[str, Any]:
    """Tunix's Llama ignores the `rope_theta` of its config. So did its Qwen3 before 0.1.8."""
    base = model.config.rope_theta
    if "config.rope_theta" not in inspect.getsource(module):
        base = inspect.signature(module.apply_rope).parameters["rope_theta"].default
    return {"model_type": "llama", "rope_parameters": _rope(base)}


def _qwen2(model: Any, module: Any) -> dict[str, Any]:
    return _llama(model, module) | {"model_type": "qwen2"}


def _qwen3(model: Any, module: Any) -> dict[str, Any]:
    if (own := model.config).num_experts is None:
        return _llama(model, module) | {"model_type": "qwen3"}
    return _llama(model, module) | {
        "model_type": "qwen3_moe",
        "num_experts": own.num_experts,
        "num_experts_per_tok": own.num_experts_per_tok,
        "moe_intermediate_size": own.hidden_dim,
        "norm_topk_prob": True,
    }


def _qwen3_5(model: Any, module: Any) -> dict[str, Any]:
    if not ((own := model.config).use_norm_offset and own.attn_output_gate):
        raise CheckpointError("Qwen3.5 needs use_norm_offset and attn_output_gate. Set both.")
    return {
        **{key: getattr(own, key) for key in dir(own) if key.startswith("linear_")},
        "model_type": "qwen3_5_text",
        "layer_types": [kind.value for kind in own.layer_types],
        "rope_parameters": _rope(own.rope_theta)
        | {"partial_rotary_factor": own.partial_rotary_factor},
    }


def _windows(model: Any) -> dict[str, Any]:
    kinds = {"LOCAL_SLIDING": "sliding_attention", "GLOBAL": "full_attention"}
    return {
        "layer_types": [kinds[layer.attn.attn_type.name] for layer in model.layers],
        "sliding_window": model.config.sliding_window_size,
    }


def _gemma2(model: Any, module: Any) -> dict[str, Any]:
    if not ((own := model.config).use_post_attn_norm and own.use_post_ffw_norm):
        raise CheckpointError("jspec does not run the first Gemma. Use Gemma 2 or a later one.")
    return _windows(model) | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": own.head_dim,
        "attn_logit_softcapping": own.attn_logits_soft_cap,
        "final_logit_softcapping": own.final_logit_softcap,
    }


def _gemma3(model: Any, module: Any) -> dict[str, Any]:
    return _windows(model) | {
        "model_type": "gemma3_text",
        "query_pre_attn_scalar": round(model.layers[0].attn.query_pre_attn_scalar ** -2),
        "rope_parameters": _gemma_ropes(model.config),
    }


def _gemma_ropes(own: Any) -> dict[str, Any]:
    return {
        "sliding_attention": _rope(own.local_base_frequency, own.local_scale_factor),
        "full_attention": _rope(own.global_base_frequency, own.global_scale_factor),
    }


def _gemma4(model: Any, module: Any) -> dict[str, Any]:
    own, ropes = model.config, _gemma_ropes(model.config)
    if own.enable_moe and "router_input" not in inspect.getsource(module):
        raise CheckpointError(
            "This Tunix gives Gemma 4's router another input than the published model does. Use "
            "Tunix 0.1.8 or later."
        )
    shares = own.local_rope_proportion, own.global_rope_proportion
    for rope, share in zip(ropes.values(), shares, strict=True):
        rope |= {"rope_type": "proportional", "partial_rotary_factor": share}
    return _windows(model) | {
        "model_type": "gemma4_text",
        "rope_parameters": ropes,
        "final_logit_softcapping": own.final_logit_softcap,
        "global_head_dim": own.global_key_size or own.head_dim,
        "num_global_key_value_heads": own.num_global_kv_heads,
        "attention_k_eq_v": own.k_eq_v_global,
        "num_kv_shared_layers": sum(i != j for i, j in enumerate(model.kv_cache_sharing_patterns)),
        "use_double_wide_mlp": own.override_kv_shared_ffw_hidden == 2 * own.hidden_dim,
        "vocab_size_per_layer_input": own.num_embed,
        "hidden_size_per_layer_input": own.per_layer_input_dim,
        "enable_moe_block": own.enable_moe,
        "num_experts": own.num_experts,
        "top_k_experts": own.num_experts_per_tok,
        "moe_intermediate_size": own.expert_dim,
    }


_FAMILIES = {
    "llama3": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3p5": _qwen3_5,
    "gemma": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
