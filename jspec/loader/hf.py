"""What the plan takes from transformers, which is imported late because that takes seconds."""

import functools
import importlib
import json
import logging
import sys
from pathlib import Path
from typing import Any

from jspec.loader.tiktoken import find_ranks, read_tiktoken
from jspec.utils.shell import kernel_shell


def parse_config(config: dict[str, Any]) -> Any:
    """With defaults filled in and older keys translated. No code of the checkpoint's is run."""
    kind = _transformers().CONFIG_MAPPING[config["model_type"]]
    return kind.from_dict(_with_floats(config))


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers saves it as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_floats(item) for key, item in value.items()}


def read_tokenizer(folder: Path, config: dict[str, Any], trust_remote_code: bool) -> Any:
    if ranks := find_ranks(folder, config):
        _transformers()
        return read_tiktoken(ranks, config)
    if _is_byte_level_llama(folder, config):
        return _transformers().PreTrainedTokenizerFast.from_pretrained(folder)
    known = config.get("model_type") in _transformers().CONFIG_MAPPING
    return _transformers().AutoTokenizer.from_pretrained(
        folder, config=parse_config(config) if known else None, trust_remote_code=trust_remote_code
    )


def _is_byte_level_llama(folder: Path, config: dict[str, Any]) -> bool:
    """DeepSeek names Llama 2's class for a tokenizer of another kind.

    Some versions of transformers believe the name, and the tokenizer then drops every space.
    """

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    settings = read("tokenizer_config.json")
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if "auto_map" in settings or not str(name or config.get("model_type")).lower().startswith(
        "llama"
    ):
        return False
    return '"ByteLevel"' in json.dumps(read("tokenizer.json").get("decoder"))


def keep_torch_out() -> None:
    """Import transformers as if torch were absent, which saves about 4 s and 240 MB.

    Its torch models then stop working, so this is only for processes that are jspec's own. A
    notebook's is not, even while `%run` runs a command.
    """
    if sys.modules.keys().isdisjoint({"torch", "transformers"}) and not kernel_shell():
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            _transformers()
        finally:
            del sys.modules["torch"]


@functools.cache
def _transformers() -> Any:
    # Without torch, it warns that models will not work. jspec's do.
    logging.getLogger("transformers").addFilter(lambda r: "PyTorch was not found" not in str(r.msg))
    return importlib.import_module("transformers")
