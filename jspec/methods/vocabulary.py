"""How a draft model's tokens correspond to its target's."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jspec.loader.tokenizer import Tokenizer
from jspec.utils.console import notice


class Translation(NamedTuple):
    own_tokens: Int[np.ndarray, " vocab"]
    """For each of the target's tokens, the drafter's for the same text, or else for its end."""
    shared: Bool[np.ndarray, " vocab"]
    """The tokens that can be drafted."""


def first_difference(target: Tokenizer, drafter: Tokenizer, drafter_name: str) -> str | None:
    """An ordinary token id that means other text to the drafter, if there is one."""
    ours, theirs = ({i: t for t, i in each.get_vocab().items()} for each in (target, drafter))
    differing = sorted(i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i])
    added = target.added_tokens_decoder.keys() & drafter.added_tokens_decoder.keys()
    if ordinary := [i for i in differing if i not in added]:
        first = ordinary[0]
        return (
            f"{len(ordinary):,} ids differ. Id {first} is {theirs[first]!r} for it and "
            f"{ours[first]!r} for the target"
        )
    if differing:
        notice(
            f"The drafter {drafter_name} names {len(differing)} special tokens differently from "
            "the target. Output is unaffected, but fewer drafts may be accepted."
        )
    return None


def translate(target: Tokenizer, drafter: Tokenizer, sizes: tuple[int, int]) -> Translation:
    """`sizes` are those of the two models' vocabularies."""
    ours, theirs = map(_texts, (target, drafter), sizes)
    own_ids = {text: token for token, text in reversed(theirs.items())}
    own_tokens, shared = np.zeros(sizes[0], np.int32), np.zeros(sizes[0], bool)
    undrafted = set(own_ids)
    for token, text in ours.items():
        endings = (text[start:] for start in range(len(text)))
        own_tokens[token] = next((own_ids[end] for end in endings if end in own_ids), 0)
        shared[token] = text in undrafted
        undrafted.discard(text)
    for role in ("bos_token_id", "eos_token_id"):
        token, own = getattr(target, role), getattr(drafter, role)
        if token in ours and own in theirs and not shared[token]:
            own_tokens[token], shared[token] = own, role == "eos_token_id"
    return Translation(own_tokens, shared)


def _texts(tokenizer: Tokenizer, size: int) -> dict[int, str]:
    """Each token's text. Of two with the same, the one that is not a byte's escape comes first.

    A token is decoded after another, since decoders drop a space at the start. One that is only
    part of a character keeps its name, which tokenizers of one kind agree on.
    """
    names = {token: name for name, token in tokenizer.get_vocab().items() if token < size}
    tokens = sorted(names, key=lambda token: (len(names[token]), token))
    lead = tokenizer.encode("a", add_special_tokens=False)
    before, *texts = tokenizer.batch_decode(
        [lead, *([*lead, token] for token in tokens)], clean_up_tokenization_spaces=False
    )
    return {
        token: f"\0{names[token]}\0" if "\ufffd" in text else text.removeprefix(before)
        for token, text in zip(tokens, texts, strict=True)
    }
