"""The MTP heads of Nemotron 3 and GLM-5.3, which transformers lacks.

This oracle is our own. Its blocks are transformers', and what joins them is restated from vLLM's
`nemotron_h/common/mtp.py` and `glm5next/common/mtp.py`. vLLM blanks the embedding at position 0 of
GLM's head, as it does for DeepSeek's. transformers does not for DeepSeek's, and neither does this.
"""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

_LAYERS = {
    "nemotron_h": {"layers_block_type": ["full_attention", "moe"]},
    "glm5_next_text": {
        "num_hidden_layers": 1,
        "layer_types": ["indexed_attention"],
        "mlp_layer_types": ["sparse"],
    },
}


class Head:
    """Adds a random head to a copy of `source`, and runs it over the whole text for each draft."""

    def __init__(self, source, folder, model_type, **options):
        self.folder, self.target = tiny.copy(source, folder), tiny.Oracle(source).model
        donor = tiny.build(model_type, noise=0.5, **options | _LAYERS[model_type])
        donor.config._experts_implementation = "eager"
        self.inner, self.config, size = donor.model, donor.config, donor.config.hidden_size
        random = torch.Generator().manual_seed(2)
        self.own = {n: 1 + torch.randn(size, generator=random) / 4 for n in ("enorm", "hnorm")}
        self.own["eh_proj"] = torch.randn(size, 2 * size, generator=random) / 4
        self.is_glm = model_type != "nemotron_h"
        self.eps = self.config.rms_norm_eps if self.is_glm else self.config.layer_norm_epsilon
        if getattr(self.config, "index_share_for_mtp_iteration", False):
            self.inner.layers[0].self_attn.indexer.register_forward_hook(self._share)

        donor.save_pretrained(folder / "donor")
        stored = load_file(folder / "donor/model.safetensors")
        stored |= {f"model.layers.0.{name}.weight": tensor for name, tensor in self.own.items()}
        depth = json.loads((source / "config.json").read_text()).get("num_hidden_layers")
        layers, norm = "mtp.layers.", "mtp.layers.1.final_layernorm."
        if self.is_glm:
            layers, norm = f"model.layers.{depth}.", f"model.layers.{depth}.shared_head.norm."
        head = {
            re.sub(r"^\w+\.layers\." + r"0\." * self.is_glm, layers, name): tensor
            for name, tensor in stored.items()
            if ".layers." in name and ".hc_" not in name
        }
        [head[f"{norm}weight"]] = [t for n, t in stored.items() if re.match(r"\w+\.norm", n)]
        body = load_file(source / "model.safetensors")
        save_file(body | head, folder / "model.safetensors", {"format": "pt"})
        shutil.rmtree(folder / "donor")

    def _share(self, module, inputs, selected):
        selected[:, self.shared_from + 1 :] = selected[:, self.shared_from, None].clone()

    @torch.no_grad()
    def logits(self, text, drafts):
        """For the draft that follows `drafts`."""
        hidden = self.target.model(torch.tensor([text[:-1]])).last_hidden_state
        self.shared_from = len(text) - 2
        for step in range(len(drafts) + 1):
            embedded = self.target.get_input_embeddings()(torch.tensor([text[1:] + drafts[:step]]))
            both = [
                torch.nn.functional.rms_norm(x, x.shape[-1:], self.own[name], self.eps)
                for x, name in ((embedded, "enorm"), (hidden, "hnorm"))
            ]
            output = self._layers(torch.cat(both, -1) @ self.own["eh_proj"].T)
            hidden = torch.cat([hidden, output[:, -1:]], 1)
        return self.target.lm_head(output[0, -1]).numpy()

    def _layers(self, x):
        if not self.is_glm:
            return self.inner(inputs_embeds=x).last_hidden_state
        [layer], counts = self.inner.layers, torch.arange(x.shape[1] + 1)[None]
        x = x + layer.self_attn(layer.input_layernorm(x), counts)[0]  # It has only one stream.
        return self.inner.norm(x + layer.mlp(layer.post_attention_layernorm(x)))
