"""Tensors that a config does not ask for: a tied head, rope's buffers, an fp8 cache's scales."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec import SetupError
from jspec.__main__ import main
from jspec.api.config import EngineConfig
from jspec.convert import open_checkpoint
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from tests import tiny
from tests.models.paged import TOKENS, paged_logits

ATTENTION = "model.layers.{}.self_attn."
CACHE_ONLY = {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}


def plan(folder, **options):
    return make_plan(EngineConfig.from_keywords({"model": folder, **options}))


def with_tensors(source, folder, tensors, **config):
    path = tiny.copy(source, folder, **config) / "model.safetensors"
    save_file(
        {n: t.clone() for n, t in (load_file(path) | tensors).items()}, path, {"format": "pt"}
    )
    return folder


def with_head(source, folder, change):
    head = load_file(source / "model.safetensors")["model.embed_tokens.weight"].clone()
    head[-1] += change
    return with_tensors(source, folder, {"lm_head.weight": head}, tie_word_embeddings=True)


def test_a_stored_head_breaks_the_tie_if_a_single_row_differs(target, tmp_path):
    copied, changed = (with_head(target, tmp_path / str(change), change) for change in (0, 1))
    assert plan(copied).target.lm_head is None
    expected = tiny.Oracle(changed).logits(TOKENS)
    assert np.abs(expected - tiny.Oracle(copied).logits(TOKENS)).max() > 0.1
    np.testing.assert_allclose(paged_logits(changed), expected, atol=1e-4)


def test_a_head_that_was_not_downloaded_is_checked_once_it_is(target, tmp_path, monkeypatch):
    copied, changed = (with_head(target, tmp_path / str(change), change) for change in (0, 1))

    def partly_downloaded(*arguments):
        checkpoint = open_checkpoint(*arguments)
        return replace(checkpoint, files=(*checkpoint.files, "last"))

    monkeypatch.setattr("jspec.loader.weights.open_checkpoint", partly_downloaded)
    same, other = plan(copied), plan(changed)
    for folder in copied, changed:
        (folder / "last").touch()
    same.weights.fetch()
    with pytest.raises(SetupError, match=r"different lm_head\.weight\. Start again"):
        other.weights.fetch()
    assert plan(changed).target.lm_head is not None


def test_ropes_buffers_are_ignored_and_unknown_tensors_are_not(target, tmp_path):
    rope = ATTENTION.format(0) + "rotary_emb."
    buffers = {rope + name: torch.ones(4) for name in ("inv_freq", "cos_cached", "sin_cached")}
    assert plan(with_tensors(target, tmp_path, buffers)).weights.count == plan(target).weights.count
    with pytest.raises(SetupError, match=f"no place for: {rope}gain"):
        plan(with_tensors(target, tmp_path, {f"{rope}gain": torch.ones(4)}))


def test_an_fp8_cache_uses_the_stored_scales(target, tmp_path):
    """Powers of two that undo larger weights leave the rounding of the original model."""
    stored, tensors = load_file(target / "model.safetensors"), {}
    by_head = torch.tensor([512.0, 2048.0])
    names = ("k_proj.k_scale", "v_proj.v_scale"), ("k_scale", "v_scale")
    for layer, scale in enumerate([torch.tensor(1024.0), by_head.reshape(2, 1, 1)]):
        prefix, rows = ATTENTION.format(layer), scale.ravel().expand(2).repeat_interleave(8)
        readers = rows.repeat_interleave(2)
        factors = {
            "q": 1 / readers[:, None],
            "k": rows[:, None],
            "v": rows[:, None],
            "o": 1 / readers,
        }
        for part, factor in factors.items():
            name = f"{prefix}{part}_proj.weight"
            tensors[name] = stored[name] * factor
        tensors |= {prefix + name: scale for name in names[layer]}
    folder = with_tensors(target, tmp_path / "source", tensors, quantization_config=CACHE_ONLY)
    assert main(["convert", str(folder), str(tmp_path / "converted")]) == 0

    actual = paged_logits(tmp_path / "converted", kv_cache_dtype="fp8", dtype="float32")
    expected = tiny.Oracle(target, fp8_cache=True).logits(TOKENS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert plan(folder).target.layers[0].self_attn.key_scale is None


@pytest.mark.parametrize(
    ("scale", "fault"), [(torch.zeros(1), "must be positive"), (torch.ones(3), "neither one scale")]
)
def test_a_bad_scale_is_refused_by_name(target, tmp_path, scale, fault):
    folder = with_tensors(target, tmp_path, {ATTENTION.format(1) + "kv_scale": scale})
    with pytest.raises(SetupError, match=f"layers.1.self_attn.kv_scale .*{fault}"):
        load_weights(plan(folder, kv_cache_dtype="fp8"))
