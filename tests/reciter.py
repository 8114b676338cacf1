"""Both kinds of tokenizer, and a real checkpoint that recites given answers."""

import functools
import itertools

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

KINDS = "byte_level", "llama_2"
MARKUP = "<think> </think> <tool_call> </tool_call> <|start|> <|channel|> <|message|> <|end|>"
SPECIAL = ["<eos>", "<s>", "<|im_start|>", "<|constrain|>", "<|eom|>", "<|eot|>", *MARKUP.split()]
VOCAB, CONTEXT, _FIRST = 320, 1024, 16
TEMPLATE = "{{ messages[0].content }}{% if tools %}~{% endif %}{{ ending }}"
_MERGES = [("b", "i"), ("bi", "g"), ("c", "a"), ("ca", "t"), (" ", "a"), (" ", "big"), (" ", "cat")]


@functools.cache
def tokenizer(kind):
    """Llama 2's has ▁ for a space, a token for each byte, and puts <s> and a space first."""
    space = "▁" if kind == "llama_2" else "Ġ"
    merges = [(a.replace(" ", space), b) for a, b in _MERGES]
    if kind == "llama_2":
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁~éabcdefghijklmnopqrstuvwxyz"]
    else:
        alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
        merges += [("ł", "è"), ("Ġ", "è")]  # Parts of two characters, in one token.
    pieces = [*SPECIAL, *alphabet, *map("".join, merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    inner = Tokenizer(models.BPE(vocab, merges, byte_fallback=kind == "llama_2"))
    if kind == "llama_2":
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", chat_template=TEMPLATE
    )


def encode(kind, text):
    """As in the middle of a text."""
    return tokenizer(kind).encode(f"<s>{text}", add_special_tokens=False)[1:]


class Reciter:
    """A GPT-2 that sees only positions. A prompt's length therefore chooses its answer."""

    def __init__(self, folder, kind, answers):
        self.folder, self.kind = folder, kind
        scripts = [[*encode(kind, answer), 0] for answer in answers]
        starts = itertools.accumulate(map(len, scripts), initial=_FIRST)
        self._starts = dict(zip(answers, starts, strict=False))
        script = [0] * (_FIRST - 1) + list(itertools.chain(*scripts))
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": CONTEXT}
        config = transformers.GPT2Config(vocab_size=VOCAB, bos_token_id=1, eos_token_id=0, **sizes)
        model = transformers.GPT2LMHeadModel(config)
        codes = torch.randn(VOCAB, 32, generator=torch.Generator().manual_seed(0))
        codes = torch.nn.functional.layer_norm(codes, [32])
        with torch.no_grad():
            for parameter in model.transformer.h.parameters():
                parameter.zero_()
            model.transformer.wte.weight.copy_(codes)
            model.transformer.wpe.weight[: len(script)] = 1000 * codes[script]
        model.save_pretrained(folder)
        tokenizer(kind).save_pretrained(folder)

    def prompt(self, answer, ending="", *, is_chat=False):
        """Text that makes it give `answer`, once `ending` has been added."""
        used = len(tokenizer(self.kind).encode(f"~{ending}", add_special_tokens=not is_chat))
        return "~" * (self._starts[answer] - used + 1)
