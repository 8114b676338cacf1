"""Tiny DeepSeek-V4 checkpoints under the published names, with their drafters.

transformers has neither drafter. The oracles here are our own: they restate vLLM's arithmetic in
torch, around transformers' decoder layers.
"""

import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from tests import tiny

DSPARK = {
    "dspark_block_size": 3,
    "dspark_noise_token_id": 299,
    "dspark_target_layer_ids": [0, 1],
    "dspark_markov_rank": 8,
    "n_mtp_layers": 2,
}
PUBLISHED_DSPARK = {  # What DeepSeek-V4-Flash-DSpark adds to the config of V4-Flash.
    "dspark_block_size": 5,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [40, 41, 42],
    "dspark_markov_rank": 256,
}
_EMBED, _RANK = tiny.EVERY["deepseek_v4"]["hidden_size"], DSPARK["dspark_markov_rank"]
_OWN_TENSORS = {
    "mtp": {
        **dict.fromkeys(["0.enorm", "0.hnorm"], (_EMBED,)),
        **dict.fromkeys(["0.e_proj", "0.h_proj"], (_EMBED, _EMBED)),
    },
    "dspark": {
        "0.main_proj": (_EMBED, 2 * _EMBED),
        "0.main_norm": (_EMBED,),
        "1.markov_head.markov_w1": (tiny.VOCAB, _RANK),
        "1.markov_head.markov_w2": (tiny.VOCAB, _RANK),
        "1.confidence_head.proj": (1, _EMBED + _RANK),
    },
}


def published(folder):
    """The tensors that transformers saved, under the names that DeepSeek gives them."""
    changes = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_"}
    changes[r"attn\.norm"] = "attn.kv_norm"
    tensors = load_file(folder / "model.safetensors")
    for theirs, name in changes.items():
        tensors = {re.sub(theirs, name, key): tensor.clone() for key, tensor in tensors.items()}
    return tensors


def _parts(method):
    """A model that lends the drafter its layers and its last norms, and the drafter's own rest."""
    depth, random = 1 + (method == "dspark"), torch.Generator().manual_seed(3)
    kinds = {"layer_types": ["sliding_attention"] * depth, "mlp_layer_types": ["moe"] * depth}
    own = {
        name: 0.25 * torch.randn(shape, generator=random) + (len(shape) == 1)
        for name, shape in _OWN_TENSORS[method].items()
    }
    return tiny.build("deepseek_v4", noise=1.0, num_hidden_layers=depth, **kinds), own


def with_drafter(source, folder, method):
    lender, own = _parts(method)
    lender.save_pretrained(folder)
    tensors, last = published(source), lender.config.num_hidden_layers - 1
    for name, tensor in published(folder).items():
        if name.startswith("layers."):
            tensors[name.replace("layers.", "mtp.")] = tensor
        elif name.startswith(("norm.", "hc_head")):
            tensors[f"mtp.{last}.{name}"] = tensor
    tensors |= {f"mtp.{name}.weight": tensor for name, tensor in own.items()}
    tiny.copy(source, folder, **DSPARK if method == "dspark" else {})
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def _normed(x, gain):
    return torch.nn.functional.rms_norm(x, gain.shape, gain, 1e-6)


class _Restated:
    def __init__(self, source, method):
        self.target, self.outputs = tiny.Oracle(source).model, {}
        lender, self.own = _parts(method)
        lender.set_experts_implementation("eager")
        self.lender = lender.model
        for index, layer in enumerate(self.target.model.layers):
            layer.register_forward_hook(lambda _, __, x, i=index: self.outputs.update({i: x}))

    def streams(self, text):
        """Each layer's output, for all of the text but its newest token."""
        self.target(torch.tensor([text[:-1]]))
        return [self.outputs[index] for index in sorted(self.outputs)]

    def run(self, layer, x, positions, mask, cache=None):
        return layer(
            x,
            attention_mask={"sliding_attention": mask},
            position_embeddings={"main": self.lender.rotary_emb(x, positions[None], "main")},
            cache=cache,
        )


class RestatedHead(_Restated):
    """Unlike vLLM, and like DeepSeek's own code, it does not blank the first embedding."""

    def __init__(self, source):
        super().__init__(source, "mtp")

    @torch.no_grad()
    def logits(self, text, drafts):
        hidden, own = self.streams(text)[-1], self.own
        for step in range(len(drafts) + 1):
            embedded = self.target.model.embed_tokens(torch.tensor([text[1:] + drafts[:step]]))
            x = _normed(hidden, own["0.hnorm"]) @ own["0.h_proj"].T
            x += (_normed(embedded, own["0.enorm"]) @ own["0.e_proj"].T)[:, :, None]
            behind = (positions := torch.arange(x.shape[1]))[:, None] - positions
            sees = (behind >= 0) & (behind < self.target.config.sliding_window)
            x = self.run(self.lender.layers[0], x, positions, sees.float().log())
            hidden = torch.cat([hidden, x[:, -1:]], 1)
        return self.target.lm_head(self.lender.norm(self.lender.hc_head(x)))[0, -1].numpy()


class RestatedDSpark(_Restated):
    def __init__(self, source, block_size=DSPARK["dspark_block_size"]):
        super().__init__(source, "dspark")
        self.block_size = block_size

    @torch.no_grad()
    def logits(self, text, drafts):
        own, start = self.own, len(text) - 1
        tapped = torch.cat([streams.mean(2) for streams in self.streams(text)], -1)
        context = _normed(tapped @ own["0.main_proj"].T, own["0.main_norm"])
        block = [text[-1]] + [DSPARK["dspark_noise_token_id"]] * (self.block_size - 1)
        x = self.target.model.embed_tokens(torch.tensor([block]))
        x = x[:, :, None].repeat(1, 1, self.target.config.hc_mult, 1)
        for layer in self.lender.layers:
            cache = self._holding(layer.self_attn, context)
            x = self.run(layer, x, start + torch.arange(len(block)), torch.zeros(()), cache)
        hidden = self.lender.hc_head(x)[0, len(drafts)]
        previous = own["1.markov_head.markov_w1"][(text + drafts)[-1]]
        bias = own["1.markov_head.markov_w2"] @ previous
        self.confidence = (own["1.confidence_head.proj"] @ torch.cat([hidden, previous])).sigmoid()
        return (self.target.lm_head(self.lender.norm(hidden)) + bias).numpy()

    def _holding(self, attention, context):
        """A cache with the context's last window, all of which every slot of the block sees."""
        angles = self.lender.rotary_emb(context, torch.arange(context.shape[1])[None], "main")
        entries = apply_rotary_pos_emb(attention.kv_norm(attention.kv_proj(context))[None], *angles)
        window = entries[:, :, -attention.sliding_window :]
        return SimpleNamespace(update=lambda new, *_, **__: [torch.cat([window, new], 2)])
