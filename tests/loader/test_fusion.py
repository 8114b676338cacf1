"""Projections that are joined while loading, against the checkpoint's own tensors."""

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file

from jspec.api.config import EngineConfig
from jspec.layers import Fusion, Placement
from jspec.layers.fusion import fuse
from jspec.layers.linear import Linear
from jspec.loader.weight_mapping import parameters
from jspec.pallas_kernels import Packed
from jspec.plan import make_plan
from jspec.plan.load import load_weights
from jspec.plan.memory import size_of
from jspec.sharding import Sharding, make_mesh
from tests import tiny
from tests.models.paged import TOKENS, paged_logits
from tests.quantizers import quantize_checkpoint


def loaded(folder, **options):
    plan = make_plan(EngineConfig.from_keywords({"model": folder, **options}))
    return load_weights(plan).target


def by_device(array):
    return [np.asarray(s.data) for s in sorted(array.addressable_shards, key=lambda s: s.device.id)]


@pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")
@pytest.mark.parametrize("kind", ["weight", "bias"])
def test_each_device_has_its_queries_beside_the_key_head_that_it_shares(checkpoint, kind):
    folder = checkpoint("qwen2")
    stored = load_file(folder / "model.safetensors")
    [slot] = loaded(folder, tensor_parallel_size=4, pipeline_parallel_size=2).layers
    [joined] = slot.self_attn.projections.joined
    for device, shard in enumerate(by_device(getattr(joined, kind).get_value())):
        layer, head = divmod(device, 4)
        q, k, v = (
            stored[f"model.layers.{layer}.self_attn.{part}_proj.{kind}"][8 * index :][:8]
            for part, index in zip("qkv", (head, head // 2, head // 2), strict=True)
        )
        np.testing.assert_array_equal(shard, np.concatenate([q, k, v]))


def test_nothing_is_held_twice(target):
    model, stored = loaded(target), load_file(target / "model.safetensors")
    assert size_of(model) == sum(tensor.nbytes for tensor in stored.values())
    assert len(parameters(model)) == len(stored) - 3 * model.num_layers


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_random_weights_are_one_model_on_every_mesh(target):
    def shards(ways):
        model = loaded(target, load_format="dummy", tensor_parallel_size=ways)
        return by_device(model.layers[0].self_attn.projections.joined[0].weight.get_value())

    heads = shards(1)[0].reshape(8, 8, 32)  # Four of queries, two of keys and two of values.
    for device, shard in enumerate(shards(4)):
        expected = heads[[device, 4 + device // 2, 6 + device // 2]]
        np.testing.assert_array_equal(shard, expected.reshape(24, 32))


def test_a_projection_that_is_quantised_otherwise_stays_apart(target, tmp_path):
    twin = quantize_checkpoint(target, tmp_path, "gptq")
    path, module = tmp_path / "model.safetensors", "model.layers.1.self_attn.k_proj."
    tensors = {n: t.clone() for n, t in load_torch(path).items() if not n.startswith(module)}
    plain = load_torch(twin / "model.safetensors")[f"{module}weight"]
    save_file(tensors | {f"{module}weight": plain}, path)

    first, second = (layer.self_attn.projections.joined for layer in loaded(tmp_path).layers)
    assert [joined.names for joined in first] == [("q_proj", "k_proj", "v_proj")]
    assert [joined.names for joined in second] == [("q_proj", "v_proj")]
    assert isinstance(second[0].weight.get_value(), Packed)
    expected = tiny.Oracle(twin).logits(TOKENS)
    np.testing.assert_allclose(paged_logits(tmp_path, dtype="float32"), expected, atol=1e-4)


@pytest.mark.parametrize(("outputs", "is_joined"), [(2**14, True), (2**14 + 1, False)])
def test_matrices_stay_apart_if_no_kernel_could_index_them_joined(outputs, is_joined):
    place = Placement(Sharding.over(make_mesh(None)), "gpu", np.dtype(np.int8))
    layer = nnx.Module()
    layer.a, layer.b = (Linear((outputs, 2**16), (None, None), place) for _ in "ab")
    layer.both = Fusion("a", "b")
    fuse(layer)
    assert bool(layer.both.joined) == is_joined
