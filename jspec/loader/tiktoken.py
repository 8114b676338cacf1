"""Tokenizers that are published as a tiktoken file and as code, read without running that code.

The file has a token's bytes in Base64 and its rank on each line. The code would add a pattern for
words, which is listed here.
"""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

_QWEN4 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PATTERNS = {"qwen4": _QWEN4, "qwen4_moe": _QWEN4}
_SETTINGS = "bos_token", "eos_token", "pad_token", "model_max_length", "chat_template"


def find_ranks(folder: Path, config: dict[str, Any]) -> Path | None:
    """The tiktoken file, if the model is of a known family and has no tokenizer.json."""
    if _pattern(config) is None or (folder / "tokenizer.json").exists():
        return None
    return next(iter([*folder.glob("tiktoken.model"), *sorted(folder.glob("*.tiktoken"))]), None)


def read_tiktoken(ranks: Path, config: dict[str, Any]) -> Any:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    class Converter(TikTokenConverter):  # type: ignore[misc]
        @staticmethod
        def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
            lines = map(bytes.split, Path(tiktoken_url).read_bytes().splitlines())
            return {base64.b64decode(token): int(rank) for token, rank in filter(None, lines)}

    settings = json.loads((ranks.parent / "tokenizer_config.json").read_bytes())
    inner = Converter(str(ranks), _pattern(config)).converted()
    added = {int(number): token for number, token in settings["added_tokens_decoder"].items()}
    if (count := inner.get_vocab_size()) < min(added):
        raise ValueError(f"{ranks.name} has {count:,} tokens, and should have {min(added):,}")
    reserved = (
        added.get(number, {"content": f"<|reserved_token_{number}|>", "special": True})
        for number in range(count, max(added) + 1)
    )
    inner.add_tokens(
        [
            AddedToken(t["content"], special=t.get("special", False), normalized=False)
            for t in reserved
        ]
    )
    given = {key: _text(settings[key]) for key in _SETTINGS if settings.get(key) is not None}
    if (template := ranks.with_name("chat_template.jinja")).exists():
        given["chat_template"] = template.read_text("utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=inner, **given)


def _pattern(config: dict[str, Any]) -> str | None:
    return _PATTERNS.get(str(config.get("model_type")).removesuffix("_text"))


def _text(setting: Any) -> Any:
    return setting["content"] if isinstance(setting, dict) else setting
