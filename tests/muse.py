"""A tiny Muse Glimmer, which transformers has only with its tower, and its assistant."""

import torch
import transformers
from transformers.cache_utils import DFlashCache

from tests import tiny


def save_target(folder):
    text = tiny.DEFAULTS["gemma3_text"] | {"vocab_size": tiny.VOCAB, "layer_rope_theta": [1e4, 0]}
    text |= {"final_logit_softcapping": 3.0, "output_multiplier": 0.7, "post_norm_eps": 0.1}
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.MuseGlimmerConfig(
        text_config=text | {"bos_token_id": None, "eos_token_id": tiny.EOS},
        vision_config=tower | {"num_attention_heads": 2},
        out_hidden_size=64,
        projector_hidden_size=8,
    )
    model = transformers.MuseGlimmerForConditionalGeneration(config).eval()
    tiny.randomise(model).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


class Assistant:
    """It saves itself in `folder`, and drafts as transformers does in its first round."""

    def __init__(self, folder, target):
        sizes = tiny.DEFAULTS["qwen3"] | {"sliding_window": 7, "vocab_size": tiny.VOCAB}
        ids = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
        config = transformers.MuseGlimmerAssistantConfig(
            **sizes, **ids, block_size=5, mask_token_id=3, target_layer_ids=[0]
        )
        self.model = tiny.randomise(transformers.MuseGlimmerAssistantModel(config).eval())
        self.model.save_pretrained(folder)
        self.target = tiny.Oracle(target).model

    @torch.no_grad()
    def logits(self, text, drafts):
        """With the target's gain and cap, which transformers leaves out of a draft's."""
        config, own = self.model.config, self.target.config.text_config
        states = self.target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        block = [text[-1], *[config.mask_token_id] * (config.block_size - 1)]
        cache = DFlashCache(config=config)
        cache.set_previous_accepted_tokens(len(text) - 1)
        hidden = self.model(
            noise_embeds=self.target.get_input_embeddings().weight[None, block],
            context_hidden_states=torch.cat([states[i + 1] for i in config.target_layer_ids], -1),
            cache=cache,
        ).last_hidden_state
        logits = self.target.lm_head(hidden[0, 1 + len(drafts)]) * own.output_multiplier
        return (own.final_logit_softcapping * (logits / own.final_logit_softcapping).tanh()).numpy()
