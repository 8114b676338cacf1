import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from jspec import SamplingParams
from jspec.protocol.logprobs import aligned
from jspec.text.detokenizer import Detokenizer
from jspec.text.spelling import spelling_of
from tests import reciter, tiny

TOKENIZER = tiny.tokenizer()
TEXTS = st.lists(st.sampled_from([*"a \né語鑫🙂\ufffd", " big", "cat"]), max_size=12).map("".join)


def run(kind, tokens, prompt=(1,), **options):
    """The text, and how much of it had settled before a stop string came."""
    detokenizer = Detokenizer(reciter.tokenizer(kind), prompt, SamplingParams(**options))
    settled = ""
    for token in tokens:
        if detokenizer.add(token, may_stop=True):
            break
        settled = detokenizer.text[: detokenizer.settled]
    detokenizer.finish()
    return detokenizer.text, settled


@given(st.lists(st.integers(0, tiny.VOCAB + 5), max_size=60), st.booleans())
def test_any_tokens_give_the_text_of_one_decode(tokens, skip):
    detokenizer = Detokenizer(TOKENIZER, [40], SamplingParams(skip_special_tokens=skip))
    for token in tokens:
        detokenizer.add(token, may_stop=True)
    detokenizer.finish()
    assert detokenizer.text == TOKENIZER.decode(tokens, skip_special_tokens=skip)


@given(
    st.text("abé語🙂", max_size=40), st.lists(st.text("abé🙂", min_size=1, max_size=3), max_size=3)
)
def test_nothing_settles_that_a_stop_string_takes_back(text, stops):
    detokenizer, settled = Detokenizer(TOKENIZER, [40], SamplingParams(stop=stops)), ""
    for token in TOKENIZER.encode(text):
        if detokenizer.add(token, may_stop=True):
            break
        settled = detokenizer.text[: detokenizer.settled]
        assert "\ufffd" not in settled
    detokenizer.finish()
    found = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    assert detokenizer.text == (text[: min(found)[1]] if found else text)
    assert detokenizer.text.startswith(settled)


def test_sentencepiece_spaces_survive_the_prompts_end_and_special_tokens():
    inner = Tokenizer(models.WordLevel({"<s>": 0, "▁one": 1, "▁two": 2}, "<s>"))
    inner.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>")
    detokenizer = Detokenizer(tokenizer, [0, 1], SamplingParams())
    for token in [2, 0, 1, 2]:
        detokenizer.add(token, may_stop=True)
    assert detokenizer.text == " two one two"


@pytest.mark.parametrize("kind", reciter.KINDS)
@given(st.text("a \né鑫🙂", min_size=1, max_size=12), TEXTS)
def test_the_output_does_not_depend_on_how_the_prompt_ends(kind, prompt, output):
    assert run(kind, reciter.encode(kind, output), reciter.encode(kind, prompt))[0] == output


@pytest.mark.parametrize("kind", reciter.KINDS)
@given(TEXTS, st.integers(0, 40))
def test_tokens_bytes_and_offsets_rebuild_a_text_wherever_it_is_cut(kind, text, count):
    spelling, tokens = spelling_of(reciter.tokenizer(kind)), reciter.encode(kind, text)[:count]
    data = b"".join(spelling[token] for token in tokens)
    assert text.encode().startswith(data)
    assert count <= len(tokens) or data == text.encode()
    pieces = [
        spelling.text(token, spelling.unfinished(tokens[:n]), is_last=n + 1 == len(tokens))
        for n, token in enumerate(tokens)
    ]
    assert run(kind, tokens)[0] == "".join(pieces) == data.decode(errors="replace")

    echoed = list(aligned(reciter.tokenizer(kind).encode(text), text, spelling))
    assert "".join(piece for piece, _ in echoed).removeprefix("<s>") == text
    assert all(text.startswith(piece, at) for piece, at in echoed if piece != "<s>")


@pytest.mark.parametrize("kind", reciter.KINDS)
def test_a_character_that_the_prompt_began_is_completed(kind):
    tokens = reciter.encode(kind, "z🙂z")
    assert run(kind, tokens[3:], tokens[:3])[0] == "🙂z"
    assert run(kind, tokens[-1:], tokens[:3])[0] == "z"


@pytest.mark.parametrize("kind", reciter.KINDS)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "<|im_start|>"}, "Yes."),
        ({"stop": ".<|im_start|>us"}, "Yes"),
        ({"stop": "<|im_start|>", "include_stop_str_in_output": True}, "Yes.<|im_start|>"),
        ({"stop": "<|im_start|>", "skip_special_tokens": False}, "Yes."),
        ({"stop": "<|im_start|>bot"}, "Yes.user"),
        ({"stop": "start"}, "Yes.user"),
        ({"stop": ["s.u", "<|im_start|>user"]}, "Ye"),
    ],
)
def test_a_skipped_token_counts_for_the_stop_strings_that_name_it(kind, options, expected):
    text, settled = run(kind, reciter.encode(kind, "Yes.<|im_start|>user"), **options)
    assert text == expected and text.startswith(settled)
