"""transformers has this language model's head only beside its tower."""

from types import SimpleNamespace

import torch
import transformers


class LanguageModel(transformers.Glm5NextPreTrainedModel):
    config: transformers.Glm5NextTextConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = transformers.Glm5NextTextModel(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, tokens):
        return SimpleNamespace(logits=self.lm_head(self.model(tokens).last_hidden_state))
