"""Qwen4's MTP head for a tiny checkpoint, and its oracle.

The oracle is our own, from vLLM's arithmetic and transformers' modules. transformers' own head
normalises each stream by itself, and cannot go on from one draft to the next.
"""

import copy

import torch
from safetensors.torch import load_file, save_file
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayerHC

from tests import tiny

_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "mtp_block": "layers.0",
}


class HeadOracle:
    """Runs the head over the whole text for each draft. With `shares`, it selects only once."""

    def __init__(self, folder, shares=False):
        self.target = tiny.Oracle(folder).model
        body, config = self.target.model, copy.deepcopy(self.target.config)
        config.layer_types = [*config.layer_types, "indexed_attention"]
        mixer = body.hyper_connection_mixer
        kinds = type(body.layers[0]), type(mixer.hc_norm), type(mixer)
        self.head = MtpLayerHC(config, *kinds, layer_idx=config.num_hidden_layers)
        self.head.hnorm.group_size = None
        with torch.no_grad():
            for parameter in self.head.parameters():
                parameter.zero_()
        tiny.randomise(self.head.eval())
        for last in mixer, self.head.hyper_connection_mixer:
            last.register_forward_pre_hook(lambda _, inputs: setattr(self, "streams", inputs[0]))
        if shares:
            self.head.mtp_block.self_attn.indexer.register_forward_hook(self._share)

    def _share(self, module, inputs, selected):
        selected[:, self.anchor + 1 :] = selected[:, self.anchor, None].clone()

    def add_to(self, folder):
        tensors = {n: t.clone() for n, t in load_file(folder / "model.safetensors").items()}
        for name, tensor in self.head.state_dict().items():
            part, _, rest = name.partition(".")
            tensors[f"mtp.{_NAMES.get(part, part)}.{rest}"] = tensor
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return folder

    @torch.no_grad()
    def logits(self, text, drafts):
        """For the draft that follows `drafts`."""
        body, self.anchor = self.target.model, len(text) - 2
        body(torch.tensor([text[:-1]]))
        states = self.streams
        for step in range(len(drafts) + 1):
            embedded = body.embed_tokens(torch.tensor([[*text[1:], *drafts[:step]]]))
            angles = body.rotary_emb(embedded, torch.arange(states.shape[1]).expand(3, 1, -1))
            mask = create_compression_mask(
                config=body.config, inputs_embeds=embedded, attention_mask=None, cache=None
            )
            output = self.head(embedded, states, angles, mask, None, None)
            states = torch.cat([states, self.streams[:, -1:]], 1)
        return self.target.lm_head(output[0, -1]).numpy()
