"""Finds a repository's quantisation config, and hands it to the method that it names."""

from dataclasses import replace

from jspec.convert.quantization import (
    awq,
    compressed_tensors,
    deepseek_v4,
    fp8,
    gptq,
    modelopt,
    mxfp4,
)
from jspec.convert.quantization.scheme import Scheme
from jspec.convert.quantization.settings import QuantizationConfig
from jspec.convert.repository import Repository

_METHODS = {
    "awq": awq.read_config,
    "compressed-tensors": compressed_tensors.read_config,
    "fp8": fp8.read_config,
    "gptq": gptq.read_config,
    "modelopt": modelopt.read_config,
    "mxfp4": mxfp4.read_config,
}
# Older exports keep their settings in a file of their own, whose name implies the method.
_SIDE_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}


def read_scheme(repository: Repository) -> Scheme | None:
    """How the checkpoint is quantised, or None if it is not. Reads only configs."""
    settings = _embedded(repository)
    if settings.get("quant_method") is None:
        for file, method in _SIDE_FILES.items():
            if (values := repository.read_json(file)) is not None:
                source = f"{repository.name}/{file}"
                return _dispatch(replace(settings, values=values, source=source), method)
    config = repository.read_json("config.json") or {}
    if config.get("model_type") == "deepseek_v4" and settings.get("quant_method") == "fp8":
        values = {"expert_dtype": config.get("expert_dtype")} | settings.values
        return deepseek_v4.read_config(replace(settings, values=values))
    return _dispatch(settings, None) if settings.values else None


def _embedded(repository: Repository) -> QuantizationConfig:
    config = QuantizationConfig(
        repository.read_json("config.json") or {}, f"{repository.name}/config.json", ""
    )
    text = config.section("text_config")
    keys = "quantization_config", "compression_config"
    settings = (text if config.get(*keys) is None else config).section(*keys)
    # The first compressed-tensors configs are nested once more, beside their sparsity.
    values = settings.values | settings.section("quantization_config").values
    dtype = text.get("dtype", "torch_dtype") or config.get("dtype", "torch_dtype")
    return QuantizationConfig(values, config.source, str(dtype))


def _dispatch(settings: QuantizationConfig, implied: str | None) -> Scheme:
    if settings.get("quant_algo"):
        implied = "modelopt"
    for key in ("load_in_4bit", "load_in_8bit"):  # Early configs of these name no method.
        if settings.get(key):
            raise settings.unsupported(key, "jspec does not read bitsandbytes")
    method = settings.choice("quant_method", among=list(_METHODS), default=implied)
    return _METHODS[method](settings)
