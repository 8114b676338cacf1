"""Writes a Llama checkpoint as GGUF, so that llama.cpp is timed on the same weights."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from jspec.convert import Checkpoint, Tensor
from jspec.loader.hf import parse_config
from jspec.loader.model import read_config
from jspec.loader.weights import Weights

_TYPES = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def can_write(weights: Weights | None) -> bool:
    if weights is None or weights.checkpoint is None or weights.quantization:
        return False
    stored = read_config(weights.checkpoint.repository)
    if stored.get("model_type") != "llama":
        return False
    config = parse_config(stored)
    biased = config.attention_bias or config.mlp_bias
    rope = config.rope_parameters["rope_type"]
    return rope == "default" and config.hidden_act == "silu" and not biased


def write_gguf(
    checkpoint: Checkpoint, dtype: np.dtype, end_tokens: Collection[int], file: Path
) -> None:
    """Requests are in token ids, so the vocabulary is only their numbers. Takes 1 to 3 ends."""
    import gguf

    config, writer = (
        parse_config(read_config(checkpoint.repository)),
        gguf.GGUFWriter(file, "llama"),
    )
    _describe(writer, config)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"{token};" for token in range(config.vocab_size)])
    writer.add_add_bos_token(False)
    ends = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
    for add, token in zip(ends, sorted(end_tokens), strict=False):
        add(token)

    checkpoint.fetch()
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in checkpoint.tensors.items():
        if not name.endswith(".weight"):
            continue
        assert isinstance(tensor, Tensor)
        values = tensor.view()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # RoPE pairs a head's rows (0, 2), (1, 3) in the checkpoint, and (0, 1), (2, 3) there.
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        values = values.astype(dtype if values.ndim > 1 else np.float32, copy=False)
        kind = gguf.GGMLQuantizationType[_TYPES[values.dtype.name]]
        writer.add_tensor(f"{names[name.removesuffix('.weight')]}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
