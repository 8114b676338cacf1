"""The config.json that each format's trainer would write for a sized layout."""

from tests.learned.layouts import EPS

MLP = 40


def mask_token(target):
    return target.vocab_size - 2


def make_config(layout, target):
    if layout.method == "medusa":
        config = _medusa(layout, target)
    else:
        formats = {"speculators": _speculators, "deepspec": _deepspec, "torchspec": _torchspec}
        flat = _flat_block if layout.block_size else _flat_eagle
        config = formats.get(layout.format, flat)(layout, target)
    return {key: value for key, value in config.items() if key not in layout.absent}


def _pick(layout, names):
    return {name: getattr(layout, name) for name in names.split()}


def _outputs(layout):
    """Taps as the layers that produce them."""
    return [tap - 1 for tap in layout.tapped]


def _layers(layout, target):
    config = {
        "model_type": "qwen3" if layout.qk_norm else "llama",
        "vocab_size": target.vocab_size,
        "hidden_size": layout.hidden_size,
        "intermediate_size": MLP,
        "hidden_act": "silu",
        "num_hidden_layers": layout.layers,
        "num_attention_heads": layout.heads,
        "num_key_value_heads": layout.kv_heads,
        "max_position_embeddings": 128,
        "rms_norm_eps": EPS,
        "tie_word_embeddings": False,
    }
    if layout.format != "authors":
        config |= {"head_dim": layout.head_dim, "attention_bias": "o_proj" in layout.biases}
    if layout.qk_norm or layout.sliding:
        kinds = "full_attention", "sliding_attention"
        config |= {
            "layer_types": [kinds[i in layout.sliding] for i in range(layout.layers)],
            "use_sliding_window": bool(layout.sliding),
            "sliding_window": layout.window if layout.sliding else None,
        }
    if layout.rope_theta is None:
        return config
    if layout.format in ("speculators", "deepspec"):
        scaling = layout.rope_scaling or {"rope_type": "default"}
        return config | {"rope_parameters": {"rope_theta": layout.rope_theta, **scaling}}
    return config | _pick(layout, "rope_theta rope_scaling")


def _second_generation(layout):
    keys = "conv_kernel_size conv_group_size selector_rank selector_top_k"
    return _pick(layout, keys) if layout.conv_kernel_size else {}


def _dspark_heads(layout):
    keys = "markov_rank markov_head_type enable_confidence_head confidence_head_with_markov"
    return _pick(layout, keys) if layout.method == "dspark" else {}


def _flat_eagle(layout, target):
    config = _layers(layout, target) | {"architectures": ["LlamaForCausalLM"]}
    if layout.method == "eagle":
        if "q_proj" in layout.biases:
            config |= {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"}
            config |= {"qkv_bias": True}
        return config | {"bias": "fc" in layout.biases}
    config["draft_vocab_size"] = layout.draft_vocab_size
    if layout.hidden_size != target.hidden_size:
        config["target_hidden_size"] = target.hidden_size
    if layout.fc_norm:
        config["fc_norm"] = True
    if layout.format == "specforge":
        config["architectures"] = ["LlamaForCausalLMEagle3"]
        config["eagle_config"] = {"use_aux_hidden_state": layout.tapped != ()}
        if layout.tapped:
            config["eagle_config"]["eagle_aux_hidden_state_layer_ids"] = _outputs(layout)
    elif layout.tapped:
        config["eagle_aux_hidden_state_layer_ids"] = layout.tapped
    return config


def _flat_block(layout, target):
    kind = "DSpark" if layout.method == "dspark" else "DFlash" + "2" * bool(layout.conv_kernel_size)
    config = _layers(layout, target) | {
        "architectures": [f"{kind}DraftModel"],
        "auto_map": {"AutoModel": f"{layout.method}.{kind}DraftModel"},
        "num_target_layers": target.num_hidden_layers,
        "block_size": layout.block_size,
    }
    if layout.is_causal is not None:
        config["is_causal"] = layout.is_causal
    own = {"mask_token_id": mask_token(target), **_second_generation(layout)}
    scales = _pick(layout, "input_embedding_scale output_multiplier final_logit_softcapping")
    own |= {key: value for key, value in scales.items() if value not in (None, 1.0)}
    if layout.tapped is None and layout.format == "zlab":
        return config | own
    if layout.tapped:
        own["target_layer_ids"] = _outputs(layout)
    if "block_size" in layout.absent:
        own["block_size"] = layout.block_size
    if layout.method == "dspark":
        own |= _dspark_heads(layout) | {"projector_type": "dspark", "confidence_head_alpha": 1.0}
        own["attention_mode"] = "mha" if layout.heads == layout.kv_heads else "gqa"
    return config | {"dflash_config": own}


def _torchspec(layout, target):
    """It names no taps if they are spread evenly, as these are over seven layers."""
    return _layers(layout, target) | {
        "architectures": ["DFlashDraftModel"],
        "model_type": "dflash",
        "num_target_layers": len(layout.tapped),
        "target_num_hidden_layers": target.num_hidden_layers,
        "target_layer_ids": None if layout.tapped == (2, 3, 5) else _outputs(layout),
        "block_size": layout.block_size,
        "mask_token_id": mask_token(target),
    }


def _deepspec(layout, target):
    config = _layers(layout, target) | {
        "num_target_layers": target.num_hidden_layers,
        "target_layer_ids": _outputs(layout),
    }
    if layout.method == "eagle3":
        return config | {
            "architectures": ["Qwen3Eagle3Model"],
            "target_model_name_or_path": target.name_or_path,
            "draft_num_hidden_layers": layout.layers,
            "ttt_length": layout.steps,
            "step_loss_decay": 0.8,
        }
    heads = _dspark_heads(layout)
    if not layout.markov_rank:
        del heads["markov_head_type"]
    if not layout.enable_confidence_head:
        del heads["confidence_head_with_markov"]
    return config | {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": layout.block_size,
        "mask_token_id": mask_token(target),
        "num_anchors": 512,
        **heads,
    }


def _speculators(layout, target):
    kind = "dflash2" if layout.conv_kernel_size else layout.method
    names = {"eagle3": "Eagle3", "dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}
    proposal = {"proposal_type": "greedy", "speculative_tokens": layout.num_drafts}
    config = {
        "architectures": [f"{names[kind]}DraftModel"],
        "speculators_model_type": kind,
        "speculators_version": "0.9.0",
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal | {"verifier_accept_k": 1, "accept_tolerance": 0.0}],
            "verifier": {
                "name_or_path": target.name_or_path,
                "architectures": target.architectures,
            },
        },
        "transformer_layer_config": _layers(layout, target),
        "draft_vocab_size": layout.draft_vocab_size,
        "target_hidden_size": None,
    }
    if kind == "eagle3":
        config |= _pick(layout, "norm_before_residual norm_before_fc fc_norm norm_output")
        return config | {"eagle_aux_hidden_state_layer_ids": layout.tapped}
    config |= _pick(layout, "block_size sample_from_anchor sliding_window_non_causal")
    config |= {"aux_hidden_state_layer_ids": layout.tapped, "mask_token_id": mask_token(target)}
    return config | _second_generation(layout) | _dspark_heads(layout)


def _medusa(layout, target):
    if layout.format == "authors":
        return {
            "base_model_name_or_path": target.name_or_path,
            "medusa_num_heads": layout.steps,
            "medusa_num_layers": layout.layers,
        }
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": layout.hidden_size,
        "vocab_size": target.vocab_size,
        "num_heads": layout.steps,
        "num_hidden_layers": layout.layers,
    }
    if layout.biases:
        config["medusa_fc_bias"] = True
    if layout.reduced:
        config["truncated_vocab_size"] = layout.draft_vocab_size
    return config
