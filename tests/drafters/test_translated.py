"""A draft model with another tokenizer."""

import numpy as np
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers

from jspec.methods.vocabulary import translate
from tests import tiny
from tests.drafters import spy


def test_it_reads_and_drafts_by_text(
    make_llm, target, sibling, oracle, monkeypatch, tmp_path, caplog
):
    folder = tiny.shuffled(sibling, tmp_path, dropped=20)
    texts = [prompt + oracle.greedy(prompt, 20) for prompt in spy.PROMPTS]
    records, _ = spy.draft_logits(lambda **sizes: make_llm(folder, **sizes), monkeypatch, texts)
    assert "It will draft the 280 tokens that they share" in caplog.text

    # A pair of letters that it lacks is read as the second letter, and never drafted.
    words, same = tiny.tokenizer(), tiny.Oracle(sibling)
    ending = {t: words.convert_tokens_to_ids(words.decode([t])[1]) for t in range(280, 300)}
    assert any(ending.keys() & text for text, *_ in records)
    for text, drafts, logits in records:
        expected = same.logits([ending.get(token, token) for token in text + drafts])[-1]
        expected[280:] = -np.inf
        np.testing.assert_allclose(logits, expected, atol=1e-4)


def test_tokenizers_of_different_kinds_share_tokens_by_their_text():
    pieces = ["<s>", "</s>", "<0x61>", "<0xC3>", "▁", "a", "b", "ab", "▁a", "xyz"]
    inner = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("a", "b")]))
    inner.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    spaced = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    by_bytes = tiny.tokenizer()

    own, shared = translate(spaced, by_bytes, (12, tiny.VOCAB))
    drafted = {pieces[t]: by_bytes.decode([own[t]]) for t in np.flatnonzero(shared)}
    assert drafted == {"</s>": "<eos>", "▁": " ", "a": "a", "b": "b", "ab": "ab"}
    assert by_bytes.batch_decode(own[[2, 8, 9], None]) == ["a", "a", "z"]
