"""Logprobs in the shapes of OpenAI's two routes, and of vLLM's `prompt_logprobs`."""

from collections.abc import Iterator, Sequence
from typing import Any

from jspec.api.outputs import CompletionOutput, Logprob
from jspec.text.spelling import Spelling

Json = dict[str, Any]
Step = dict[int, Logprob]
_LEAST_LOGPROB = -9999.0  # JSON has no infinity.


def finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


def for_chat(
    output: CompletionOutput, count: int | None, spelling: Spelling, *, as_ids: bool
) -> Json:
    def entry(token: int, step: Step) -> Json:
        found = step[token]
        return {
            "token": _id(token) if as_ids else found.decoded_token,
            "logprob": finite(found),
            "bytes": (*spelling[token],),
        }

    content = []
    for token, step in zip(output.token_ids, output.logprobs or (), strict=True):
        best = sorted(step, key=lambda other: step[other].rank)[:count]
        content.append(entry(token, step) | {"top_logprobs": [entry(t, step) for t in best]})
    return {"content": content}


def for_completion(
    tokens: list[int],
    steps: Sequence[Step | None],
    texts: list[str],
    offsets: list[int],
    *,
    as_ids: bool,
) -> Json:
    texts = list(map(_id, tokens)) if as_ids else texts
    rows = list(zip(tokens, steps, texts, strict=True))
    return {
        "tokens": texts,
        "text_offset": offsets,
        "token_logprobs": [step and finite(step[token]) for token, step, _ in rows],
        "top_logprobs": [
            step and _by_text(step, token, text, as_ids) for token, step, text in rows
        ],
    }


def for_prompt(steps: Sequence[Step | None]) -> list[Json | None]:
    def entry(found: Logprob) -> Json:
        return {"logprob": finite(found), "rank": found.rank, "decoded_token": found.decoded_token}

    return [{str(t): entry(e) for t, e in step.items()} if step else None for step in steps]


def text_of(token: int, entry: Logprob) -> str:
    return _id(token) if entry.decoded_token is None else entry.decoded_token


def aligned(tokens: list[int], text: str, spelling: Spelling) -> Iterator[tuple[str, int]]:
    """Each of a prompt's tokens as `text` has it, and where. Tokenizers add tokens and spaces."""
    at = 0
    for index, token in enumerate(tokens):
        piece = spelling.text(token, spelling.unfinished(tokens[max(index - 3, 0) : index]))
        if not text.startswith(piece, at) and text.startswith(piece.removeprefix(" "), at):
            piece = piece.removeprefix(" ")
        yield piece, at
        if text.startswith(piece, at) or token not in spelling.special:
            at = min(at + len(piece), len(text))


def _id(token: int) -> str:
    return f"token_id:{token}"


def _by_text(step: Step, chosen: int, text: str, as_ids: bool) -> dict[str, float]:
    """Two tokens can spell the same. The less likely then goes by its id, unless it was chosen."""
    named = {text: finite(step[chosen])}
    for token, entry in step.items():
        if token != chosen:
            name = text_of(token, entry)
            named[_id(token) if as_ids or name in named else name] = finite(entry)
    return named
