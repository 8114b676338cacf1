"""Quantised copies of tiny checkpoints, laid out as they are published.

compressed-tensors does the rounding, and the packing too except for AWQ and GPTQ. The slow tier
checks the formats that are not its own against their libraries.
"""

import functools
import json
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

_LINEAR = re.compile(r"(_proj[^.]*|\.w[123])\.weight$")
_STACKED = re.compile(r"\.experts\.(gate_up|down)_proj$")

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
INT8 = {"type": "int", "num_bits": 8, "strategy": "channel"}
FP8 = {"type": "float", "num_bits": 8, "strategy": "channel"}
FP8_TENSOR = FP8 | {"strategy": "tensor"}
FP8_BLOCK = FP8 | {"strategy": "block", "block_structure": [32, 32]}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
MXFP4 = NVFP4 | {"strategy": "group", "group_size": 32}
ASYMMETRIC = {"symmetric": False}

# For each name: compressed-tensors' format, and its arguments for the weights.
COMPRESSED = {
    "ct-int4": ("pack-quantized", INT4),
    "ct-int4-asymmetric": ("pack-quantized", INT4 | ASYMMETRIC),
    "ct-int8": ("pack-quantized", INT8),
    "ct-fp8": ("float-quantized", FP8),
    "ct-nvfp4": ("nvfp4-pack-quantized", NVFP4),
}


def compress(weight, format_, arguments):
    """A module's tensors as compressed-tensors writes them, and its reading of them in float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme, dequantize
    from compressed_tensors.quantization.utils import calculate_qparams

    nvfp4 = format_ == "nvfp4-pack-quantized"
    if format_.endswith("fp4-pack-quantized"):
        arguments = arguments | {"scale_dtype": torch.float8_e4m3fn if nvfp4 else torch.uint8}
    args = QuantizationArgs(**arguments)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    block = args.block_structure or (1, args.group_size or weight.shape[1])
    if args.strategy == "tensor":
        low, high = weight.aminmax()
    else:
        peaks = functools.partial(torch.max_pool2d, kernel_size=block, ceil_mode=True)
        low, high = -peaks(-weight[None])[0], peaks(weight[None])[0]
    state = {"weight": weight}
    if nvfp4:
        state["weight_global_scale"] = (448 * 6 / weight.abs().max()).reshape(1)
    gain = state.get("weight_global_scale")
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(low, high, args, gain)

    compressor = BaseCompressor.get_value_from_registry(format_)
    stored = compressor.compress(state, scheme)
    if not nvfp4:
        return stored, compressor.decompress(stored, scheme)["weight"].float()
    # These are the steps of `decompress`, which would round the result to bfloat16.
    codes = unpack_fp4_from_uint8(stored["weight_packed"], *weight.shape).float()
    return stored, dequantize(codes, stored["weight_scale"].float(), args=args, global_scale=gain)


def round_to_groups(weight, bits, group_size, symmetric):
    """Unsigned codes and zeros, float16 scales, and the weight that they stand for."""
    groups = weight.unflatten(1, (-1, group_size))
    top = 2**bits - 1
    if symmetric:
        scales = (2 * groups.abs().amax(2) / top).half().float()
        zeros = torch.full_like(scales, 2 ** (bits - 1))
    else:
        scales = ((groups.amax(2) - groups.amin(2)) / top).half().float()
        zeros = (-groups.amin(2) / scales).round().clamp(1, top)  # GPTQ has no room for a 0.
    codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
    rounded = (codes - zeros[..., None]) * scales[..., None]
    return codes.flatten(1), zeros, scales.half(), rounded.flatten(1)


def _pack(nibbles, order=range(8)):
    fields = nibbles.long().unflatten(1, (-1, 8))[..., list(order)]
    return (fields << 4 * torch.arange(8)).sum(2).int()


def _awq(weight):
    codes, zeros, scales, rounded = round_to_groups(weight, 4, 16, symmetric=False)
    pack = functools.partial(_pack, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(codes.T), "qzeros": pack(zeros.T), "scales": scales.T}, rounded


def _gptq(weight):
    codes, zeros, scales, rounded = round_to_groups(weight, 4, 16, symmetric=True)
    stored = {"qweight": _pack(codes).T, "qzeros": _pack(zeros.T - 1), "scales": scales.T}
    return stored | {"g_idx": torch.arange(weight.shape[1]).int() // 16}, rounded


def _shuffle(weight):
    """An order of the inputs that differs from one matrix to the next."""
    return weight.abs().sum(0).argsort()


def _gptq_sorted(weight):
    order = _shuffle(weight)
    codes, zeros, scales, rounded = round_to_groups(weight[:, order], 4, 16, symmetric=True)
    places = order.argsort()
    stored = {"qweight": _pack(codes[:, places]).T, "qzeros": _pack(zeros.T - 1)}
    return stored | {"scales": scales.T, "g_idx": places.int() // 16}, rounded[:, places]


def compress_sorted(weight, format_="pack-quantized", arguments=INT4 | ASYMMETRIC):
    """With `actorder: group`, which compressed-tensors wrote in earlier releases."""
    from compressed_tensors.compressors.pack_quantized import helpers

    stored, rounded = compress(weight[:, (order := _shuffle(weight))], format_, arguments)
    places, bits = order.argsort(), arguments["num_bits"]
    if format_ == "pack-quantized":
        codes = helpers.unpack_from_int32(stored["weight_packed"], bits, weight.shape)
        stored["weight_packed"] = helpers.pack_to_int32(codes[:, places], bits)
    else:
        stored["weight"] = stored["weight"][:, places]
    return stored | {"weight_g_idx": places.int() // arguments["group_size"]}, rounded[:, places]


def _fp8_block(weight):
    stored, rounded = compress(weight, "float-quantized", FP8_BLOCK)
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, rounded


def _modelopt_fp8(weight):
    stored, rounded = compress(weight, "float-quantized", FP8_TENSOR)
    scales = {"weight_scale": stored["weight_scale"][0], "input_scale": torch.tensor(0.5)}
    return stored | scales, rounded


def _modelopt_nvfp4(weight):
    stored, rounded = compress(weight, "nvfp4-pack-quantized", NVFP4)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.tensor(0.5),
    }, rounded


def _mxfp4(stack):
    """Unquantised experts are `[experts, inputs, outputs]`, and quantised ones the transpose."""
    experts, inputs, outputs = stack.shape
    stored, rounded = compress(stack.mT.reshape(-1, inputs), "mxfp4-pack-quantized", MXFP4)
    return {
        "blocks": stored["weight_packed"].reshape(experts, outputs, -1, 16),
        "scales": stored["weight_scale"].reshape(experts, outputs, -1),
    }, rounded.reshape(experts, outputs, inputs).mT


WRITERS = {
    **{
        name: functools.partial(compress, format_=format_, arguments=arguments)
        for name, (format_, arguments) in COMPRESSED.items()
    },
    "awq": _awq,
    "gptq": _gptq,
    "fp8-block": _fp8_block,
    "modelopt-fp8": _modelopt_fp8,
    "modelopt-nvfp4": _modelopt_nvfp4,
    "mxfp4": _mxfp4,
}
FORMATS = tuple(WRITERS)
SORTED = {"gptq-sorted": _gptq_sorted, "ct-sorted": compress_sorted}
"""With groups in activation order."""
WRITERS |= SORTED


def compressed_config(format_, arguments, **more):
    return {
        "quant_method": "compressed-tensors",
        "format": format_,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": arguments}},
        "quantization_status": "compressed",
        **more,
    }


def quantization_config(format, skipped=()):
    """What `format` puts in config.json, if it leaves the modules `skipped` alone."""
    listed = ["lm_head", *skipped]
    if format == "gptq-sorted":
        return quantization_config("gptq", skipped) | {"desc_act": True}
    if format == "ct-sorted":
        arguments = INT4 | ASYMMETRIC | {"actorder": "group"}
        return compressed_config("pack-quantized", arguments, ignore=listed)
    if format in COMPRESSED:
        return compressed_config(*COMPRESSED[format], ignore=listed)
    if format.startswith("modelopt"):
        algorithm = format.removeprefix("modelopt-").upper()
        return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": listed}
    if format == "gptq":
        dynamic = {f"-:{re.escape(module)}$": {} for module in skipped}
        return {
            "quant_method": "gptq",
            "bits": 4,
            "group_size": 16,
            "sym": True,
            "dynamic": dynamic,
        }
    return {
        "awq": {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": 16},
        "fp8-block": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
        "mxfp4": {"quant_method": "mxfp4"},
    }[format] | {"modules_to_not_convert": listed}


def quantize_checkpoint(source: Path, folder: Path, format: str, only: str = ".*") -> Path:
    """Write a quantised copy of `source` to `folder`, and return the folder of its float32 twin.

    The regex `only` is searched for in each linear's tensor name. AWQ and GPTQ pack eight outputs
    to a word, so they leave alone a linear whose outputs do not fill words.
    """
    stored, twin, skipped = {}, {}, []
    for file in source.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            twin[name] = tensor.float() if tensor.is_floating_point() else tensor
            module = name.removesuffix(".weight")
            pattern, axes, joint = (_STACKED, 3, "_") if format == "mxfp4" else (_LINEAR, 2, ".")
            if not pattern.search(name) or tensor.ndim != axes:
                stored[name] = tensor
            elif not re.search(only, name) or (
                format.startswith(("awq", "gptq")) and len(tensor) % 8
            ):
                stored[name] = tensor
                skipped.append(module.rpartition(".")[0] if format == "mxfp4" else module)
            else:
                parts, twin[name] = WRITERS[format](twin[name])
                stored |= {module + joint + leaf: part for leaf, part in parts.items()}
    assert any(stored.get(name) is None or stored[name].itemsize == 1 for name in twin), (
        f"No weight of {source} is quantised by {format} and {only!r}."
    )
    _save(source, folder, stored, quantization_config=quantization_config(format, skipped))
    _save(source, folder / "twin", twin, dtype="float32")
    return folder / "twin"


def _save(source, folder, tensors, **config):
    weights = shutil.ignore_patterns("*.safetensors", "*.safetensors.index.json")
    shutil.copytree(source, folder, ignore=weights, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    contiguous = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
    save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
