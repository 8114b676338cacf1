import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from jspec import SamplingParams
from jspec.text.detokenizer import Detokenizer
from tests import tiny

TOKENIZER = tiny.tokenizer()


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


def byte_fallback_tokenizer():
    """As Llama 2's: a run of byte tokens decodes as a whole, or not at all."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"a": 256}
    inner = Tokenizer(models.BPE(vocab, [], byte_fallback=True))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.mark.parametrize("tokenizer", [TOKENIZER, byte_fallback_tokenizer()])
@given(st.text("a\né鑫🙂", min_size=1, max_size=12), st.text("a\né鑫🙂", max_size=12))
def test_the_output_does_not_depend_on_how_the_prompt_ends(tokenizer, prompt, output):
    detokenizer = Detokenizer(tokenizer, tokenizer.encode(prompt), SamplingParams())
    for token in tokenizer.encode(output):
        detokenizer.add(token, may_stop=True)
    assert detokenizer.text == output


def test_a_character_that_the_prompt_began_is_completed():
    tokens = TOKENIZER.encode("z🙂z")
    detokenizer = Detokenizer(TOKENIZER, tokens[:3], SamplingParams())
    for token in tokens[3:]:
        detokenizer.add(token, may_stop=True)
    assert detokenizer.text == "🙂z"
