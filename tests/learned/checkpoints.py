"""Random tensors under each format's names, and the files that hold them."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.learned.configs import MLP, make_config
from tests.learned.layouts import LAYOUTS, Layout

_RECORD = "layout.txt"  # What was asked for, so that `Restated` need not interpret the config.
_TORCHSPEC = {
    "fc.weight": "context_proj.weight",
    "hidden_norm.weight": "context_norm.weight",
    "norm.weight": "final_norm.weight",
}


def save(folder, name, target_folder, **changes):
    """`changes` are fields of `Layout`, or `taps`."""
    target = transformers.AutoConfig.from_pretrained(target_folder)
    layout, path = LAYOUTS[name].sized(target, **changes), Path(folder)
    path.mkdir(parents=True, exist_ok=True)
    (path / _RECORD).write_text(json.dumps(asdict(layout)))
    (path / "config.json").write_text(json.dumps(make_config(layout, target), indent=2))
    tensors = dict(_Tensors(layout, target))
    if layout.format == "torchspec":
        tensors = {_TORCHSPEC.get(name, name): tensor for name, tensor in tensors.items()}
    if layout.format == "authors":
        file = "medusa_lm_head.pt" if layout.method == "medusa" else "pytorch_model.bin"
        torch.save(tensors, path / file)
    else:
        save_file(tensors, path / "model.safetensors", {"format": "pt"})
    return folder


def describe(folder):
    """The layout that `save` wrote here, with its changes and sizes."""
    fields = json.loads((Path(folder) / _RECORD).read_text())
    return Layout(**{k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()})


def read_tensors(folder):
    tensors = {}
    for path in Path(folder).iterdir():
        if path.suffix == ".safetensors":
            tensors |= load_file(path)
        elif path.suffix in (".bin", ".pt"):
            tensors |= torch.load(path, weights_only=True)
    usual = {theirs: ours for ours, theirs in _TORCHSPEC.items()}
    return {usual.get(name, name): tensor for name, tensor in tensors.items()}


def layer_prefix(layout, index):
    lone = layout.method == "eagle3" and layout.format in ("authors", "specforge") and index == 0
    return "midlayer." if lone else f"layers.{index}."


def medusa_names(layout, head):
    """Of one head's blocks, and of its output layer."""
    blocks = range(layout.layers)
    if layout.format == "authors":
        return [f"{head}.{j}.linear" for j in blocks], f"{head}.{layout.layers}"
    return [f"blocks.{head}.layers.{j}" for j in blocks], f"lm_heads.{head}"


class _Tensors(dict):
    def __init__(self, layout, target):
        self.layout, self.hidden, self.vocab = layout, layout.hidden_size, target.vocab_size
        self.random = torch.Generator().manual_seed(3)
        self.kept = torch.randperm(self.vocab, generator=self.random)[: layout.draft_vocab_size]
        if layout.method == "medusa":
            self.medusa()
            return
        self.ends(len(layout.taps(target.num_hidden_layers)), target.hidden_size)
        for index in range(layout.layers):
            self.layer(index)
        self.block_heads()

    def draw(self, name, *shape, scale=0.25, mean=0.0):
        self[name] = mean + scale * torch.randn(shape, generator=self.random)

    def norm(self, name, width=None):
        self.draw(f"{name}.weight", width or self.hidden, mean=1.0)

    def linear(self, name, outputs, inputs, bias=False):
        # Keeps sizes steady: EAGLE feeds its own output back with no norm.
        self.draw(f"{name}.weight", outputs, inputs, scale=inputs**-0.5)
        if bias or name.split(".")[-1] in self.layout.biases:
            self.draw(f"{name}.bias", outputs)

    def medusa(self):
        for head in range(self.layout.steps):
            blocks, output = medusa_names(self.layout, head)
            for block in blocks:
                self.linear(block, self.hidden, self.hidden, bias=bool(self.layout.biases))
            self.linear(output, len(self.kept), self.hidden)
        if self.layout.reduced:
            self["token_map"] = self.kept

    def ends(self, taps, width):
        layout = self.layout
        if layout.own_embedding:
            self.draw("embed_tokens.weight", self.vocab, self.hidden)
        if layout.method == "eagle":
            self.linear("fc", self.hidden, 2 * self.hidden)
            return
        self.norm("norm")
        if taps:
            self.linear("fc", self.hidden, taps * width)
        if layout.block_size:
            self.norm("hidden_norm")
        if layout.norm_before_fc:
            self.norm("input_norm", taps * width)
        for tap in range(taps * layout.fc_norm):
            self.norm(f"fc_norm.{tap}", width)
        if layout.own_head or layout.reduced:
            self.linear("lm_head", len(self.kept), self.hidden)
        if layout.reduced or (layout.format, layout.method) == ("specforge", "eagle3"):
            self["d2t"] = self.kept.sort().values - torch.arange(len(self.kept))
            self["t2d"] = torch.isin(torch.arange(self.vocab), self.kept)

    def layer(self, index):
        layout, hidden, prefix = self.layout, self.hidden, layer_prefix(self.layout, index)
        paired = layout.method == "eagle3" and index == 0
        if paired:
            self.norm(f"{prefix}hidden_norm")
        if layout.method != "eagle" or index:
            self.norm(f"{prefix}input_layernorm")
        for part, heads in ("q", layout.heads), ("k", layout.kv_heads), ("v", layout.kv_heads):
            name = f"{prefix}self_attn.{part}"
            self.linear(f"{name}_proj", heads * layout.head_dim, hidden * (1 + paired))
            if layout.qk_norm and part != "v":
                self.norm(f"{name}_norm", layout.head_dim)
        self.linear(f"{prefix}self_attn.o_proj", hidden, layout.heads * layout.head_dim)
        self.norm(f"{prefix}post_attention_layernorm")
        self.linear(f"{prefix}mlp.gate_proj", MLP, hidden)
        self.linear(f"{prefix}mlp.up_proj", MLP, hidden)
        self.linear(f"{prefix}mlp.down_proj", hidden, MLP)
        if size := layout.conv_kernel_size:
            groups = hidden // layout.conv_group_size
            for name in f"{prefix}attention_conv", f"{prefix}mlp_conv":
                self.draw(f"{name}.base_kernel", 2, size, hidden, scale=0.5)
                self.draw(f"{name}.kernel_projection.weight", 2 * size * groups, hidden, scale=0.05)

    def block_heads(self):
        layout, hidden = self.layout, self.hidden
        if layout.conv_kernel_size:
            for side in "predecessor", "successor":
                name = f"candidate_selector.{side}_codebook"
                self.draw(name, self.vocab, layout.selector_rank, scale=0.5)
            self.linear("candidate_selector.hidden_projection", layout.selector_rank, hidden)
        if rank := layout.markov_rank:
            self.draw("markov_head.markov_w1.weight", self.vocab, rank, scale=1.0)
            self.linear("markov_head.markov_w2", len(self.kept), rank)
            if layout.markov_head_type == "gated":
                self.linear("markov_head.gate_proj", rank, hidden + rank, bias=True)
            if layout.markov_head_type == "rnn":
                self.linear("markov_head.joint_proj", 3 * rank, hidden + 2 * rank, bias=True)
        if layout.enable_confidence_head:
            width = hidden + rank * layout.confidence_head_with_markov
            self.linear("confidence_head.proj", 1, width, bias=True)
