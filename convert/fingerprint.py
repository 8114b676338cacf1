"""Tells a model's files from others that were later saved under the same name."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jspec.convert.checkpoint import open_checkpoint
from jspec.convert.repository import Repository

_CONFIGS = ["config.json", "generation_config.json", "*quant*_config.json"]
_TOKENIZER = """tokenizer* vocab.* merges.txt *.model *.tiktoken special_tokens_map.json
    added_tokens.json chat_template.* additional_chat_templates/*""".split()
_BLOCKS, _BLOCK_BYTES = 1024, 4096


def weights_fingerprint(repository: Repository, load_format: str) -> str:
    """A remote model's commit. For a folder, a digest of its configs and of samples of weights."""
    if repository.commit is not None:
        return repository.commit
    files = () if load_format == "dummy" else open_checkpoint(repository, load_format).files
    with ThreadPoolExecutor(8) as pool:
        samples = pool.map(_sample, [repository.folder / file for file in files])
    return _digest([*_contents(repository, _CONFIGS), *samples])


def tokenizer_fingerprint(repository: Repository) -> str:
    """It covers the chat template."""
    return _digest(_contents(repository, _TOKENIZER))


def _contents(repository: Repository, patterns: list[str]) -> list[bytes]:
    paths = {path for pattern in patterns for path in repository.folder.glob(pattern)}
    return [path.read_bytes() for path in sorted(paths) if path.is_file()]


def _sample(path: Path) -> bytes:
    """Evenly spaced blocks, which are the whole of a file of up to 4 MiB."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for offset in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
            file.seek(offset)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.digest()


def _digest(parts: Iterable[bytes]) -> str:
    each = (hashlib.sha256(part).digest() for part in parts)
    return hashlib.sha256(b"".join(each)).hexdigest()[:40]
