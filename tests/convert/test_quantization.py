"""Each quantised format against its own library, and the configs and files that are refused."""

import importlib.metadata
import json
import subprocess
import sys
import tracemalloc
import types

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jspec.convert import CheckpointError, Quantized, Tensor, open_repository
from jspec.convert.quantization import quantize, read_scheme
from jspec.convert.safetensors import read_tensors
from tests import quantizers, tiny
from tests.quantizers import (
    ASYMMETRIC,
    FP8,
    FP8_BLOCK,
    FP8_TENSOR,
    INT4,
    INT8,
    MXFP4,
    NVFP4,
    compress,
    compressed_config,
    quantization_config,
)

E4M3, BF16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
E2M1 = np.array([sign * x for sign in (1, -1) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
AWQ, GPTQ = quantization_config("awq"), quantization_config("gptq")
PACKED = quantization_config("ct-int4")
NAME = "model.layers.0.mlp.up_proj"
LINEAR_FORMATS = [name for name in quantizers.FORMATS if name != "mxfp4"]
LINEAR_FORMATS += quantizers.SORTED


def dequantize(weight):
    """The formula that `Quantized` documents, in float64, where it is exact."""
    parts = {name: part.view() for name, part in weight.parts.items()}
    for name, part in weight.parts.items():
        assert (parts[name].shape, parts[name].dtype) == (part.shape, part.dtype)
        assert part.shape[:-1] == ((1,) if name == "order" else weight.shape[:-1])
    codes, scales = parts["codes"], parts["scales"]
    assert codes.dtype == (np.int8 if weight.kind == "int8" else np.uint8)
    if weight.kind == "fp8":
        codes = codes.view(E4M3)
    elif weight.kind != "int8":
        nibbles = np.stack([codes % 16, codes // 16], -1).reshape(weight.shape)
        codes = nibbles - 8.0 if weight.kind == "int4" else E2M1[nibbles]
    if weight.kind == "nvfp4":
        scales = scales.view(E4M3)
    elif weight.kind == "mxfp4":
        scales = 2 ** (scales - 127.0)
    group = np.arange(weight.shape[-1]) // weight.group_size
    assert scales.shape[-1] == group[-1] + 1
    zeros = parts["zeros"][..., group] if "zeros" in parts else 0
    held = (codes.astype(float) - zeros) * scales.astype(float)[..., group] * parts.get("gains", 1)
    return held[:, parts["order"][0].argsort()] if "order" in parts else held


def assert_stands_for(weight, expected):
    """Equal once rounded to the library's dtype. Only NVFP4 has a second product to round."""
    if weight.kind == "nvfp4":
        # A library rounds scale * gain and then the product. A reciprocal gain is a third rounding.
        np.testing.assert_allclose(dequantize(weight), expected, rtol=3 * 2.0**-24, atol=0)
    else:
        assert torch.equal(torch.tensor(dequantize(weight)).to(expected.dtype), expected)


def form(weight):
    if not isinstance(weight, Quantized):
        return None
    parts = {name: (part.shape, part.dtype) for name, part in weight.parts.items()}
    return weight.kind, weight.shape, weight.group_size, parts


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def scheme_in(folder):
    return read_scheme(open_repository(str(folder), None, None))


def tensors_in(folder):
    return read_tensors(open_repository(str(folder), None, None), "model.safetensors")


def unreadable(tensors):
    def view():
        pytest.fail("Data was read.")

    return {name: Tensor(tensor.shape, tensor.dtype, view) for name, tensor in tensors.items()}


@pytest.fixture
def scheme(tmp_path):
    def make(config, **more):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config, **more}))
        return scheme_in(tmp_path)

    return make


@pytest.fixture
def files(tmp_path):
    """One module's tensors, by way of a file."""

    def make(stored, prefix=f"{NAME}."):
        path = tmp_path / "model.safetensors"
        path.unlink(missing_ok=True)
        save_file({prefix + leaf: part.contiguous() for leaf, part in stored.items()}, path)
        return tensors_in(tmp_path)

    return make


@pytest.fixture
def load(scheme, files):
    def make(config, stored):
        gathered = scheme(config).gather(files(stored))
        assert list(gathered) == [f"{NAME}.weight"]
        return gathered[f"{NAME}.weight"]

    return make


# Each format against its own library.

CHANNEL4, GROUP8 = INT8 | {"num_bits": 4}, INT4 | {"num_bits": 8}


@pytest.mark.parametrize(
    ("format_", "arguments"),
    [
        *[
            ("pack-quantized", arguments | symmetry)
            for arguments in (INT4, CHANNEL4, GROUP8, INT8)
            for symmetry in ({}, ASYMMETRIC)
        ],
        ("pack-quantized", INT4 | {"actorder": "weight"}),
        *[
            ("int-quantized", arguments)
            for arguments in (INT8, INT8 | ASYMMETRIC, INT8 | {"strategy": "tensor"}, GROUP8, INT4)
        ],
        *[("float-quantized", arguments) for arguments in (FP8, FP8_TENSOR, FP8_BLOCK)],
        ("naive-quantized", FP8),
        ("nvfp4-pack-quantized", NVFP4),
        ("mxfp4-pack-quantized", MXFP4),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(map(str, value.values())),
)
def test_compressed_tensors(scheme, load, format_, arguments):
    # 139 rows leave the last word of zero points, and the last block, part empty.
    stored, expected = compress(random(139, 96), format_, arguments)
    config = compressed_config(format_, arguments)
    weight = load(config, stored)
    assert_stands_for(weight, expected)
    described = scheme(config, dtype="float32").describe(f"{NAME}.weight", (139, 96))
    assert form(described) == form(weight)


@pytest.mark.parametrize(
    ("format_", "arguments", "actorder"),
    [
        ("pack-quantized", INT4, "group"),
        ("pack-quantized", GROUP8 | ASYMMETRIC, True),
        ("int-quantized", GROUP8, "dynamic"),
    ],
)
def test_compressed_tensors_in_activation_order(load, format_, arguments, actorder):
    stored, expected = quantizers.compress_sorted(random(139, 96), format_, arguments)
    config = compressed_config(format_, arguments | {"actorder": actorder})
    assert_stands_for(load(config, stored), expected)

    natural, expected = compress(random(139, 96), format_, arguments)
    assert_stands_for(load(config, natural | {"weight_g_idx": torch.full((96,), -1)}), expected)
    with pytest.raises(CheckpointError, match=f"lacks {NAME}.weight_g_idx"):
        load(config, natural)
    uneven = load(config, stored | {"weight_g_idx": stored["weight_g_idx"].clip(1)})
    with pytest.raises(CheckpointError, match="does not give each group 16 inputs"):
        uneven.parts["codes"].view()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["ct-int4", "ct-fp8"])
def test_scales_keep_their_dtype(scheme, load, name, dtype):
    stored, expected = quantizers.WRITERS[name](random(8, 32).to(getattr(torch, dtype)))
    weight = load(quantization_config(name), stored)
    assert weight.parts["scales"].dtype == dtype
    assert_stands_for(weight, expected.to(getattr(torch, dtype)))
    described = scheme(quantization_config(name), torch_dtype=dtype).describe(NAME, (8, 32))
    assert form(described) == form(weight)


def test_mixed_precision_gives_each_module_its_own_layout(scheme, files):
    # The first two have tensors of the same shapes, so only the config tells them apart.
    modules = {
        "a.exact": ("a.exact", "pack-quantized", GROUP8, 32),
        "a.other": ("re:a", "pack-quantized", INT4 | {"group_size": 32}, 64),
        "b.a": ("Linear", "nvfp4-pack-quantized", NVFP4, 32),
        "renamed": ("original", "float-quantized", FP8, 32),
    }
    groups, stored, expected = {"cache": {"targets": ["Attention"], "weights": None}}, {}, {}
    for module, (target, format_, arguments, inputs) in modules.items():
        groups[module] = {"targets": [target], "format": format_, "weights": arguments}
        parts, expected[f"{module}.weight"] = compress(random(8, inputs), format_, arguments)
        stored |= {f"{module}.{leaf}": part for leaf, part in parts.items()}
    mixed = scheme(PACKED | {"format": "mixed-precision", "config_groups": groups})
    gathered = mixed.gather(files(stored, prefix=""))
    assert gathered.keys() == expected.keys()
    for name, weight in gathered.items():
        assert_stands_for(weight, expected[name])
    kinds = [mixed.describe(name, (8, 32)).kind for name in expected]
    assert kinds == ["int8", "int4", "nvfp4", "nvfp4"]


@pytest.mark.parametrize("name", ["ct-int4", "ct-int4-asymmetric", "ct-fp8"])
def test_early_compressed_tensors_saved_zero_points_unpacked(load, name):
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    stored, expected = quantizers.WRITERS[name](random(8, 32))
    zeros = torch.zeros_like(stored["weight_scale"], dtype=torch.int8)
    if "weight_zero_point" in stored:
        zeros = unpack_from_int32(stored["weight_zero_point"], 4, zeros.shape, packed_dim=0)
    weight = load(quantization_config(name), stored | {"weight_zero_point": zeros})
    assert_stands_for(weight, expected)


@pytest.mark.parametrize("shape", [(576, 256), (192, 200), (100, 64)])
@pytest.mark.parametrize("leaf", ["weight_scale_inv", "weight_scale"])
def test_fp8_blocks_with_ragged_edges(load, shape, leaf):
    blocks = FP8_BLOCK | {"block_structure": [128, 128]}
    stored, expected = compress(random(*shape), "float-quantized", blocks)
    stored[leaf] = stored.pop("weight_scale")
    weight = load({"quant_method": "fp8", "weight_block_size": [128, 128]}, stored)
    assert_stands_for(weight, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fp8_with_one_scale_and_scales_for_activations(load, dtype):
    stored, expected = compress(random(24, 32), "float-quantized", FP8_TENSOR)
    stored["weight_scale"] = stored["weight_scale"][0].to(dtype)
    stored |= {leaf: torch.tensor(2.0) for leaf in ("input_scale", "output_scale", "q_scale")}
    weight = load({"quant_method": "fp8", "activation_scheme": "static"}, stored)
    assert (weight.group_size, weight.parts["scales"].dtype) == (32, np.float32)
    assert_stands_for(weight, expected)


def test_mxfp4(scheme, files):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 2, 16), generator=generator).byte()
    scales = torch.randint(100, 150, (3, 10, 2), generator=generator).byte()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    tensors = files({"blocks": blocks, "scales": scales, "bias": random(3, 10)}, f"{name}_")
    gathered = scheme({"quant_method": "mxfp4"}).gather(tensors)
    assert gathered.keys() == {name, f"{name}_bias"}
    assert_stands_for(gathered[name], convert_moe_packed_tensors(blocks, scales).mT)


def test_gptq_zeros_that_borrowed_from_their_neighbours(load):
    stored, _ = quantizers.WRITERS["gptq"](random(8, 16))
    stored["qzeros"] = torch.tensor([[0x7F305A01 - 0x11111111]], dtype=torch.int32)
    zeros = load(GPTQ | {"sym": False}, stored).parts["zeros"].view()
    assert (zeros[:, 0] + 8).tolist() == [1, 0, 10, 5, 0, 3, 15, 7]


@pytest.fixture
def bare_import(monkeypatch):
    """Import a module without running its parents, which want far more packages than it does."""
    before = set(sys.modules)
    roots = set()

    def run(distribution, module):
        site = importlib.metadata.distribution(distribution)
        path = module.split(".")
        roots.add(path[0])
        for depth in range(1, len(path)):
            package = types.ModuleType(".".join(path[:depth]))
            package.__path__ = [str(site.locate_file("/".join(path[:depth])))]
            sys.modules.setdefault(package.__name__, package)
        return importlib.import_module(module)

    yield run
    for name in set(sys.modules) - before:
        if name.partition(".")[0] in roots:
            del sys.modules[name]


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [16, 128, -1])
def test_awq_against_autoawq(bare_import, load, group_size):
    dequantize_gemm = bare_import("autoawq", "awq.utils.packing_utils").dequantize_gemm
    inputs, size = 384, 384 if group_size == -1 else group_size
    generator = torch.Generator().manual_seed(0)
    stored = {
        "qweight": torch.randint(-(2**31), 2**31, (inputs, 5), generator=generator).int(),
        "qzeros": torch.randint(-(2**31), 2**31, (inputs // size, 5), generator=generator).int(),
        "scales": random(inputs // size, 40).half(),
    }
    expected = dequantize_gemm(**stored, bits=4, group_size=size).T
    assert_stands_for(load(AWQ | {"group_size": group_size}, stored), expected)


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, -1])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptq_against_auto_round(bare_import, load, version, bits, group_size, symmetric):
    bare_import("auto-round", "auto_round.utils.bit_packing")
    sys.modules["auto_round.utils"].get_packing_device = lambda device: torch.device("cpu")
    file = "qlinear_torch_zp" if version == "gptq" else "qlinear_torch"
    library = bare_import("auto-round", f"auto_round_extension.torch.{file}")

    linear = torch.nn.Linear(1088, 64, bias=False)
    _, zeros, scales, linear.weight.data = quantizers.round_to_groups(
        random(64, 1088), bits, 1088 if group_size == -1 else group_size, symmetric
    )
    packed = library.QuantLinear(bits, group_size, 1088, 64, bias=False, g_idx=True)
    packed.device = "cpu"  # The second version reads this, and leaves its callers to set it.
    packed.pack(linear, scales.float(), zeros)
    options = {"bits": bits, "group_size": group_size, "sym": symmetric, "format": version}
    weight = load(GPTQ | options, packed.state_dict())
    assert ("zeros" in weight.parts) != symmetric
    assert_stands_for(weight, linear.weight.data)
    assert_stands_for(weight, packed(torch.eye(1088)).T.half())
    if group_size > 0:
        packed.g_idx = packed.g_idx[random(1088).argsort()]
        shuffled = load(GPTQ | options | {"desc_act": True}, packed.state_dict())
        assert_stands_for(shuffled, packed(torch.eye(1088)).T.half())


MODELOPT = """
import sys
import torch
from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

weight = torch.randn(40, 96, generator=torch.Generator().manual_seed(0))
packed, scales, gain = NVFP4QTensor.quantize(weight, 16)
stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": gain}
expected = packed.dequantize(scale=scales, double_scale=gain, block_sizes={-1: 16})
cases = {"NVFP4": (stored, expected)}
for algorithm, axis in [("FP8", None), ("FP8_PER_CHANNEL_PER_TOKEN", 0)]:
    packed, scales = FP8QTensor.quantize(weight, axis=axis)
    stored = {"weight": packed._quantized_data, "weight_scale": scales.squeeze()}
    cases[algorithm] = stored, packed.dequantize(scale=scales)
torch.save(cases, sys.argv[1])
"""


@pytest.mark.slow
def test_against_modelopt(load, tmp_path):
    # In a process of its own: its plug-ins hook into transformers, which is other tests' oracle.
    subprocess.run([sys.executable, "-c", MODELOPT, tmp_path / "cases.pt"], check=True)
    cases = torch.load(tmp_path / "cases.pt")
    assert len(cases) == 3
    listed = {name: {"quant_algo": name} for name in cases}
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": listed}
    for algorithm, (stored, expected) in cases.items():
        weight = load({"quant_method": "modelopt", "quant_algo": algorithm}, stored)
        assert_stands_for(weight, expected)
        assert_stands_for(load({"quant_method": "modelopt"} | mixed, stored), expected)


# Whole checkpoints.


@pytest.mark.parametrize("format_", LINEAR_FORMATS)
def test_a_checkpoint_matches_its_twin_and_its_config(checkpoint, tmp_path, format_):
    twin = quantizers.quantize_checkpoint(checkpoint("qwen2"), tmp_path, format_, r"mlp|0\.self")
    expected = load_file(twin / "model.safetensors")
    scheme, tensors = scheme_in(tmp_path), tensors_in(tmp_path)
    assert scheme_in(twin) is None
    gathered, planned = scheme.gather(tensors), scheme.gather(unreadable(tensors))
    assert gathered.keys() == planned.keys() == expected.keys()
    assert sum(isinstance(weight, Quantized) for weight in gathered.values()) == 10
    for name, weight in gathered.items():
        if isinstance(weight, Quantized):
            assert_stands_for(weight, expected[name])
        else:
            assert weight is tensors[name]
        if name.endswith(("_proj.weight", "lm_head.weight")):
            assert form(scheme.describe(name, weight.shape)) == form(weight) == form(planned[name])


def test_gpt_oss_matches_its_twin_and_its_config(tmp_path):
    stem = "model.layers.{}.mlp.experts.{}_proj"
    shapes = {"gate_up": (3, 32, 128), "down": (3, 64, 32)}
    stacks = {stem.format(i, name): random(*shapes[name]) for i in (0, 1) for name in shapes}
    source, folder = tmp_path / "source", tmp_path / "quantised"
    source.mkdir()
    (source / "config.json").write_text("{}")
    save_file(stacks, source / "model.safetensors")
    twin = quantizers.quantize_checkpoint(source, folder, "mxfp4", only=r"layers\.0")
    scheme, tensors = scheme_in(folder), tensors_in(folder)
    gathered, planned = scheme.gather(tensors), scheme.gather(unreadable(tensors))
    assert gathered.keys() == stacks.keys()
    for name, expected in load_file(twin / "model.safetensors").items():
        assert form(scheme.describe(name, tuple(expected.mT.shape))) == form(planned[name])
        if "layers.0" in name:
            assert_stands_for(gathered[name], expected.mT)


@pytest.mark.parametrize("format_", ["ct-int4", "ct-fp8", "fp8-block", "modelopt-nvfp4"])
def test_codes_that_already_fit_are_not_copied(load, format_):
    weight = load(quantization_config(format_), quantizers.WRITERS[format_](random(8, 32))[0])
    codes = weight.parts["codes"].view()
    assert isinstance(codes, np.memmap) and not codes.flags.writeable


# Configs.

EXPERT, SHARED = "mlp.experts.7.down_proj", "mlp.shared_experts.up_proj"
DENSE, ATTENTION, INDEXER = "mlp.up_proj", "self_attn.o_proj", "self_attn.indexer.weights_proj"
STACK = "mlp.experts.gate_up_proj"
EVERY = {EXPERT, SHARED, DENSE, ATTENTION, INDEXER, STACK}


def quantized_in(scheme, layer):
    def described(module):
        name = f"model.layers.{layer}.{module}"
        if module == STACK:
            return scheme.describe(name, (4, 576, 256))
        return scheme.describe(f"{name}.weight", (576, 256))

    return set(filter(described, EVERY))


@pytest.mark.parametrize(
    ("folder", "words", "modules"),
    [
        ("deepseek-ai--DeepSeek-R1", "fp8, blocks of 128x128", EVERY),
        ("Qwen--Qwen3-30B-A3B-FP8", "fp8, blocks of 128x128", EVERY),
        ("zai-org--GLM-5.2-FP8", "fp8, blocks of 128x128", EVERY - {INDEXER}),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", "modelopt fp8, whole rows", EVERY),
        ("openai--gpt-oss-120b", "mxfp4, groups of 32", {EXPERT, STACK}),
    ],
)
def test_real_configs(folder, words, modules):
    scheme = scheme_in(tiny.CONFIGS / folder)
    assert str(scheme) == words and words.startswith(scheme.method)
    assert quantized_in(scheme, 22) == modules
    assert scheme.describe("lm_head.weight", (512, 256)) is None


@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_glm_nvfp4_quantises_only_the_routed_experts_of_layers_3_to_77(tmp_path, file):
    (tmp_path / file).write_bytes((tiny.CONFIGS / "nvidia--GLM-5.2-NVFP4" / file).read_bytes())
    scheme = scheme_in(tmp_path)
    assert str(scheme) == "modelopt nvfp4, groups of 16"
    for layer in range(79):
        # Layers with experts have no dense MLP for the config to exclude.
        expected = {EXPERT, STACK, DENSE} if 3 <= layer <= 77 else set()
        assert quantized_in(scheme, layer) == expected


def test_mixed_precision_gives_each_module_its_own_format():
    scheme = scheme_in(tiny.CONFIGS / "nvidia--Qwen3.6-35B-A3B-NVFP4")

    def kind(module):
        weight = scheme.describe(f"model.language_model.layers.0.{module}.weight", (32, 32))
        return weight and weight.kind

    modules = "linear_attn.out_proj", "mlp.experts.7.up_proj", "linear_attn.in_proj_a"
    assert list(map(kind, modules)) == ["fp8", "nvfp4", None]


def test_kimi_keeps_its_config_with_the_text_model(tmp_path):
    weights = INT4 | {"group_size": 32, "actorder": None, "block_structure": None}
    ignore = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]
    ignore += [r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
    config = compressed_config("pack-quantized", weights, ignore=ignore, kv_cache_scheme=None)
    (tmp_path / "config.json").write_text(
        json.dumps({"text_config": {"dtype": "bfloat16", "quantization_config": config}})
    )
    scheme = scheme_in(tmp_path)
    assert str(scheme) == "compressed-tensors int4, groups of 32"
    assert quantized_in(scheme, 5) == {EXPERT, STACK}
    scales = scheme.describe(f"model.layers.5.{STACK}", (4, 64, 256)).parts["scales"]
    assert (scales.shape, scales.dtype) == ((4, 64, 8), BF16)
    with pytest.raises(CheckpointError, match="only from a config"):
        scales.view()


def test_unquantised_models_have_no_scheme(tmp_path, scheme):
    assert scheme_in(tmp_path) is None
    assert scheme(None) is None
    assert scheme_in(tiny.CONFIGS / "zai-org--GLM-5.2") is None


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (
            "quant_config.json",
            {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True},
            "awq asymmetric int4, groups of 64",
        ),
        ("quantize_config.json", {"bits": 8, "group_size": -1, "desc_act": True}, "gptq int8"),
        ("quantize_config.json", GPTQ | {"desc_act": True, "static_groups": True}, "gptq int4"),
        ("quantize_config.json", AWQ, "awq"),
        ("config.json", {"quantization_config": {"quant_algo": "W4A16_NVFP4"}}, "modelopt nvfp4"),
        ("config.json", {"compression_config": PACKED}, "compressed-tensors int4"),
        (
            "config.json",
            {"compression_config": {"quantization_config": PACKED, "sparsity_config": {}}},
            "compressed-tensors int4",
        ),
        (
            "config.json",
            {"quantization_config": PACKED | {"sparsity_config": {"format": "dense"}}},
            "compressed-tensors int4",
        ),
    ],
)
def test_other_places_and_spellings(tmp_path, file, content, words):
    (tmp_path / file).write_text(json.dumps(content))
    assert str(scheme_in(tmp_path)).startswith(words)


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": FP8},
    ],
)
def test_a_quantised_cache_leaves_the_weights_alone(scheme, files, config):
    tensors = files({"weight": random(8, 16), "k_scale": torch.tensor(1.0)})
    assert scheme(config).gather(tensors) == tensors
    assert scheme(config).describe(f"{NAME}.weight", (8, 16)) is None


def test_gptq_overrides(scheme):
    dynamic = {r"+:.*\.1\.": {"bits": 8, "group_size": 64}, r"-:.*mlp": {}, "layers": {"bits": 8}}
    gptq = scheme(GPTQ | {"dynamic": dynamic})
    assert (quantized_in(gptq, 0), quantized_in(gptq, 1)) == ({ATTENTION, INDEXER}, EVERY)
    weights = [gptq.describe(f"model.layers.{i}.{ATTENTION}.weight", (8, 128)) for i in (0, 1)]
    assert [(weight.kind, weight.group_size) for weight in weights] == [("int4", 16), ("int8", 64)]
    assert gptq.describe("lm_head.weight", (8, 128)) is None
    assert scheme(GPTQ | {"lm_head": True}).describe("lm_head.weight", (8, 128)).kind == "int4"
    listed = scheme(GPTQ | {"modules_in_block_to_quantize": [[ATTENTION], [DENSE]]})
    assert quantized_in(listed, 0) == {ATTENTION, DENSE}


def test_fp8_skips_whole_components(scheme):
    fp8 = scheme({"quant_method": "fp8", "ignored_layers": ["model.layers.1", "o_proj"]})
    assert (quantized_in(fp8, 1), quantized_in(fp8, 10)) == (set(), EVERY - {ATTENTION})


# Refusals.


def packed(**arguments):
    return compressed_config("pack-quantized", INT4 | arguments)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, 'quant_method to "bitsandbytes"'),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "gguf"}, "gguf"),
        ({"quant_method": ["awq"]}, "quant_method"),
        ({"bits": 4, "group_size": 64}, "does not set quant_method"),
        ("awq", "quantization_config .* must be an object"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"version": "marlin"}, "marlin"),
        (AWQ | {"format": "gemv_fast"}, "gemv_fast"),
        (AWQ | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ | {"bits": 8}, "bits to 8"),
        (AWQ | {"zero_point": False}, "zero_point to false"),
        (AWQ | {"group_size": 0}, "group_size to 0"),
        (AWQ | {"group_size": "128"}, "must be a positive integer"),
        (AWQ | {"modules_to_not_convert": "gate"}, "must be a list"),
        (GPTQ | {"bits": 2}, "bits to 2"),
        (GPTQ | {"bits": 3}, "bits to 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"format": "bitblas"}, "bitblas"),
        (GPTQ | {"is_marlin_format": True}, "Marlin"),
        (GPTQ | {"pack_dtype": "int16"}, "int16"),
        (GPTQ | {"sym": "yes"}, "must be true or false"),
        (GPTQ | {"dynamic": {".*": {"bits": 3}}}, "bits to 3"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "not a regular expression"),
        (GPTQ | {"modules_in_block_to_quantize": [[1]]}, "must be a list"),
        (packed(actorder="random"), 'actorder to "random"'),
        (packed(num_bits=3), "num_bits to 3"),
        (packed(type="float"), 'type to "float"'),
        (packed(strategy="token"), "token"),
        (packed(group_size=None), "does not set group_size"),
        (PACKED | {"format": "marlin-24"}, "marlin-24"),
        (PACKED | {"format": "mxfp8-quantized"}, "mxfp8"),
        (PACKED | {"format": "dense"}, "dense"),
        (PACKED | {"format": "mixed-precision"}, "does not set format"),
        (PACKED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (PACKED | {"moe_sparsity_config": {"method": "prune"}}, "pruned experts"),
        (PACKED | {"transform_config": {"config_groups": {"u": {}}}}, "rotations"),
        (PACKED | {"ignore": ["re:*"]}, "not a regular expression"),
        (PACKED | {"config_groups": {"W4A16": ["Linear"]}}, "W4A16"),
        (PACKED | {"config_groups": {"group_0": {"weights": INT4}}}, "does not set targets"),
        (compressed_config("float-quantized", FP8 | ASYMMETRIC), "symmetric to false"),
        (compressed_config("nvfp4-pack-quantized", MXFP4), "group_size to 32"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        ({"quant_method": "modelopt"}, "does not set quant_algo"),
        ({"quant_algo": "W4A16_AWQ"}, "W4A16_AWQ"),
        ({"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "W8A8_SQ_PER_CHANNEL"),
        ({"quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_that_are_refused(scheme, config, cause):
    with pytest.raises(CheckpointError, match=rf"config\.json.*{cause}.*\. (Use|Correct) "):
        scheme(config)


@pytest.mark.parametrize("format_", quantizers.FORMATS)
def test_missing_and_misshapen_tensors_are_named(scheme, files, format_):
    stacked = format_ == "mxfp4"
    prefix = f"{NAME}_" if stacked else f"{NAME}."
    stored, _ = quantizers.WRITERS[format_](random(2, 64, 64) if stacked else random(64, 64))
    tensors = unreadable(files(stored, prefix))
    gather = scheme(quantization_config(format_)).gather
    for name, tensor in tensors.items():
        if name.endswith("input_scale"):
            continue
        for wrong in (
            Tensor((*tensor.shape, 3), tensor.dtype, tensor.view),
            Tensor(tensor.shape, np.dtype(ml_dtypes.float8_e5m2), tensor.view),
        ):
            with pytest.raises(CheckpointError, match=f"{name} is .* should be"):
                gather(tensors | {name: wrong})
        if not name.endswith(("g_idx", "weight_shape")):
            with pytest.raises(CheckpointError, match=rf"lacks {name}\."):
                gather({other: tensors[other] for other in tensors if other != name})


def test_scales_for_another_group_size_are_refused(load):
    with pytest.raises(CheckpointError, match=r"scales is float16 \[4, 8\], .* \[2, 8\]"):
        load(AWQ | {"group_size": 32}, quantizers.WRITERS["awq"](random(8, 64))[0])


def test_tensors_that_would_change_the_weight_are_not_passed_over(scheme, files, load):
    stored, _ = quantizers.WRITERS["modelopt-fp8"](random(8, 32))
    with pytest.raises(CheckpointError, match=f"{NAME}.pre_quant_scale"):
        load(quantization_config("modelopt-fp8"), stored | {"pre_quant_scale": random(32)})
    stack = files({"down_proj": random(2, 8, 32).to(torch.float8_e4m3fn)}, "experts.")
    with pytest.raises(CheckpointError, match=r"holds experts\.down_proj"):
        scheme(quantization_config("fp8-block")).gather(stack)


@pytest.mark.parametrize(
    ("format_", "leaf", "value", "cause"),
    [
        ("gptq", "g_idx", [0, 1] * 16, "activation order"),
        ("ct-int4", "weight_g_idx", [0, 1] * 16, "activation order"),
        ("gptq", "qzeros", [[0x77777777], [0x77777677]], "off centre"),
        ("ct-int8", "weight_shape", [8, 30], "fill their words"),
    ],
)
def test_what_a_config_hides_is_refused_on_reading(load, format_, leaf, value, cause):
    stored, _ = quantizers.WRITERS[format_](random(8, 32))
    weight = load(quantization_config(format_), stored | {leaf: torch.tensor(value).int()})
    for part in weight.parts.values():
        with pytest.raises(CheckpointError, match=f"{NAME}.{leaf} .*{cause}"):
            part.view()


# Quantising on load.


def tensor_of(array):
    return Tensor(array.shape, array.dtype, lambda: array)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize("shape", [(700, 500), (3, 5, 7)])
@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_rounds_as_torch_does(kind, shape, dtype):
    values = random(*shape).numpy().astype(dtype).swapaxes(-1, -2)
    values[..., 1, :] = 0
    weight = quantize(tensor_of(values), kind)
    assert (weight.kind, weight.shape, weight.group_size) == (kind, values.shape, shape[-2])

    exact = torch.tensor(values.astype(np.float32))
    scales = exact.abs().amax(-1, keepdim=True) / (127 if kind == "int8" else 448)
    scaled = (exact / scales).nan_to_num()
    codes = scaled.round() if kind == "int8" else scaled.to(torch.float8_e4m3fn).float()
    assert_stands_for(weight, codes * scales)


def test_every_e4m3_and_every_tie_between_two():
    exact = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    ties = (exact[1:] + exact[:-1]) / 2
    row = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, 448)])
    values = np.stack([row, -row])
    codes = quantize(tensor_of(values), "fp8").parts["codes"].view()
    np.testing.assert_array_equal(codes, values.astype(E4M3).view(np.uint8))


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_quantize_is_lazy_and_makes_no_float_copy(kind):
    tensor = tensor_of(np.ones((4096, 4096), BF16))
    assert quantize(unreadable({"": tensor})[""], kind).shape == tensor.shape
    tracemalloc.start()
    codes = quantize(tensor, kind).parts["codes"].view()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * codes.nbytes


def test_quantize_refuses_what_it_cannot_round():
    for array in (np.ones(4, np.float32), np.ones((4, 4), np.int8)):
        with pytest.raises(CheckpointError, match="Cannot quantise"):
            quantize(tensor_of(array), "int8")
    for value in (-np.inf, np.nan):
        with pytest.raises(CheckpointError, match="infinity or a NaN"):
            quantize(tensor_of(np.array([[1, value]], BF16)), "fp8").parts["codes"].view()
