"""Tiny random checkpoints written by transformers, which is also their oracle."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jspec import SamplingParams

CONFIGS = Path(__file__).parent / "configs"
CONTEXT = 96
VOCAB = 300
EOS = 0
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
    "{% if tools %}{{ tools[0].name }};{% endif %}{{ mood }}"
    "{% if add_generation_prompt %}bot:{% endif %}"
)

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA = {**_SIZES, "intermediate_size": 48, "num_key_value_heads": 2}
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": {**_LLAMA, "sliding_window": None},
    "qwen2": _LLAMA,
    "qwen3": {**_LLAMA, "head_dim": 16},
    "opt": {**_SIZES, "ffn_dim": 48},
    "gpt2": _SIZES,
}
_WORDS = [a + b for a in "abcdef" for b in "abcdefg"]


def tokenizer(words=_WORDS):
    """Every byte, some pairs of letters, and two special tokens: 300 in all."""
    pieces = ["<eos>", "<sep>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *words]
    inner = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [tuple(w) for w in words]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", sep_token="<sep>", chat_template=TEMPLATE
    )


def build(model_type="llama", noise=0.0, **options):
    """Weights are large enough, norms and biases included, that any mistake shows in the logits."""
    common = {"vocab_size": VOCAB, "max_position_embeddings": 128}
    ids = {"eos_token_id": EOS, "bos_token_id": None, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(
        model_type, **(common | ids | _DEFAULTS[model_type] | options)
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    values, jitter = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(generator=values)
            parameter += noise * torch.randn(parameter.shape, generator=jitter)
            parameter *= 0.25
            parameter += parameter.ndim == 1 and name.endswith("weight")
    return model


def save(folder, model_type="llama", **options):
    model = build(model_type, **options)
    model.save_pretrained(folder)
    if model.config.vocab_size >= VOCAB:
        tokenizer().save_pretrained(folder)
    return folder


def copy(source, folder, **config):
    """A copy of a checkpoint to tamper with, and with these keys changed in its config."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


class Oracle:
    """transformers on the CPU, with no cache."""

    def __init__(self, folder, dtype=torch.float32):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()

    @torch.no_grad()
    def logits(self, tokens):
        """For one sequence, or for several of one length."""
        tokens = np.asarray(tokens)
        logits = self.model(torch.tensor(np.atleast_2d(tokens))).logits.double().numpy()
        return logits.reshape(*tokens.shape, -1)

    def greedy(self, prompt, count):
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]


def prompt(length, seed=0):
    return np.random.default_rng([seed, length]).integers(2, VOCAB, length).tolist()


def params(max_tokens=20, **options):
    """Greedy, and to the limit, unless told otherwise."""
    return SamplingParams(
        **{"temperature": 0, "ignore_eos": True, **options}, max_tokens=max_tokens
    )


def run(llm, prompts, sampling):
    """The first sample for each list of token ids."""
    results = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
    return [result.outputs[0] for result in results]


def run_one(llm, tokens, sampling):
    return run(llm, [tokens], sampling)[0]


def assert_idle(llm):
    """Nothing is running, and every page and slot is back."""
    scheduler = llm._engine.scheduler
    scheduler.check()
    assert not scheduler.running
    assert not scheduler.waiting
