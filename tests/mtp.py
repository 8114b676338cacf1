"""Tiny checkpoints with an MTP head in the published layout, and transformers' head as oracle."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests import tiny

TYPES = ["deepseek_v3", "glm_moe_dsa", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]
RELATIVES = ["glm4_moe", "glm4_moe_lite", "deepseek_v32"]
_LAST = {"layer_types": "full_attention", "indexer_types": "full"}


def add_head(folder, model_type, modules=1, **options):
    """The layers of its `modules` are taken from a deeper model."""
    config = json.loads((folder / "config.json").read_text())
    depth, hidden, qwen = config["num_hidden_layers"], config["hidden_size"], "qwen" in model_type
    options = tiny.EVERY[model_type] | options | {"num_hidden_layers": depth + modules}
    options |= {k: [*options[k], *[kind] * modules] for k, kind in _LAST.items() if k in options}
    tiny.build(model_type, **options).save_pretrained(folder / "deeper")
    deeper, head = load_file(folder / "deeper" / "model.safetensors"), {}
    random = torch.Generator().manual_seed(2)
    for number in range(modules):
        layer = {
            match[1]: tensor
            for name, tensor in deeper.items()
            if (match := re.search(rf"layers\.{depth + number}\.(.*)", name))
        }
        norms = [0.25 * torch.randn(hidden, generator=random) + (not qwen) for _ in range(3)]
        own = [*norms, 0.25 * torch.randn(hidden, 2 * hidden, generator=random)]
        if qwen:  # Its modules share these four.
            names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc"
            head |= {f"mtp.{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
            head |= {f"mtp.layers.{number}.{name}": tensor for name, tensor in layer.items()}
            continue
        names = "enorm", "hnorm", "shared_head.norm", "eh_proj"
        layer |= {f"{name}.weight": tensor for name, tensor in zip(names, own, strict=True)}
        # Published heads carry copies of these two. Zeros here show that they are not used.
        layer |= {
            f"{n}.weight": torch.zeros(config["vocab_size"], hidden)
            for n in ("embed_tokens", "shared_head.head")
        }
        head |= {f"model.layers.{depth + number}.{name}": tensor for name, tensor in layer.items()}
    if modules > 1:
        key = "mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers"
        config.pop("num_mtp_layers", None)
        (folder / "config.json").write_text(json.dumps(config | {key: modules}))

    shutil.rmtree(folder / "deeper")
    (folder / "model.safetensors").rename(folder / "body.safetensors")
    save_file(head, folder / "head.safetensors")
    files = dict.fromkeys(load_file(folder / "body.safetensors"), "body.safetensors")
    index = {"metadata": {}, "weight_map": files | dict.fromkeys(head, "head.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def make_head_useful(folder, scale):
    """A random head is never right. But with embeddings `scale` times as large, the next token
    depends largely on the last, and a head that passes on its embedding often agrees."""
    body, head = (load_file(folder / f"{part}.safetensors") for part in ("body", "head"))
    body, head = ({name: t.clone() for name, t in part.items()} for part in (body, head))
    body["model.embed_tokens.weight"] *= scale
    for name, tensor in head.items():
        if name.endswith(("eh_proj.weight", "mtp.fc.weight")):
            tensor[:, : len(tensor)] = scale * torch.eye(len(tensor))
        elif name.endswith(("enorm.weight", "pre_fc_norm_embedding.weight")):
            tensor.fill_(float("enorm" in name))
        elif name.endswith(("shared_head.norm.weight", "mtp.norm.weight")):
            tensor.copy_(body["model.norm.weight"])
    save_file(body, folder / "body.safetensors", {"format": "pt"})
    save_file(head, folder / "head.safetensors", {"format": "pt"})
    return folder


def without_head(source, folder):
    """As quantisers often leave a checkpoint."""
    tiny.copy(source, folder)
    for name in "head.safetensors", "model.safetensors.index.json":
        (folder / name).unlink()
    (folder / "body.safetensors").rename(folder / "model.safetensors")
    return folder


class HeadOracle:
    """Runs transformers' head over the whole text for each draft, with no cache."""

    def __init__(self, folder, modules=1):
        self.target = tiny.Oracle(folder).model
        config = self.target.config
        config.num_mtp_layers = modules
        if hasattr(config, "layer_types"):
            config.mtp_layer_types = config.layer_types[-1:] * modules
        if hasattr(config, "layer_types") or hasattr(config, "mlp_layer_types"):
            config.mtp_mlp_layer_types = ["sparse"] * modules
        if "qwen" not in config.model_type:
            self.target._keys_to_ignore_on_load_unexpected = [
                rf"model\.layers\.{config.num_hidden_layers + n}" for n in range(modules)
            ]
        self.head = MtpModel.from_pretrained(self.target).eval()
        self.shared_from, layer = None, self.head.layers[0].mtp_block
        if config.model_type == "glm_moe_dsa":  # Its layers also return their selection.
            layer.register_forward_hook(lambda module, inputs, output: output[0])
        if getattr(config, "index_share_for_mtp_iteration", False):
            layer.self_attn.indexer.register_forward_hook(self._share)

    def _share(self, module, inputs, selected):
        selected[:, self.shared_from + 1 :] = selected[:, self.shared_from, None].clone()

    @torch.no_grad()
    def logits(self, text, drafts):
        """For the draft that follows `drafts`."""
        hidden = self.target.model(torch.tensor([text[:-1]])).last_hidden_state
        self.shared_from = len(text) - 2
        last = len(self.head.layers) - 1
        for step in range(len(drafts) + 1):
            module = min(step, last)
            tokens = torch.tensor([[*text[1:], *drafts[:step]][module:]])
            positions = torch.arange(tokens.shape[1])[None]
            output = self.head.forward_layer(module, hidden, positions, None, input_ids=tokens)
            hidden = output if step < last else torch.cat([hidden, output[:, -1:]], 1)
        return self.target.lm_head(output[0, -1]).numpy()
