"""The target's side of an oracle: its states, from transformers, and its vocabulary."""

import numpy as np
import torch

from tests import tiny


class Target:
    def __init__(self, folder):
        self.model = tiny.Oracle(folder).model
        self.config, self._seen = self.model.config, {}
        self.embedding = self.model.get_input_embeddings().weight
        self.head = self.model.get_output_embeddings().weight
        body = self.model.base_model
        body = getattr(body, "decoder", body)
        name = next(n for n in ("norm", "ln_f", "final_layer_norm") if hasattr(body, n))
        getattr(body, name).register_forward_pre_hook(self._keep)

    def _keep(self, module, inputs):
        self._before_norm = inputs[0]

    @torch.no_grad()
    def states(self, tokens):
        """hs[0] to hs[L], then the final norm of hs[L], for all tokens but the anchor."""
        text = tuple(int(token) for token in tokens[:-1])
        if text not in self._seen:
            output = self.model(torch.tensor([text]), output_hidden_states=True, use_cache=False)
            *entering, normed = output.hidden_states
            states = *entering, self._before_norm, normed
            self._seen[text] = [state.reshape(len(text), -1) for state in states]
        return self._seen[text]

    def features(self, tokens, taps):
        states = self.states(tokens)
        return torch.cat([states[tap] for tap in taps], -1)

    def spread(self, logits, ids=None):
        """By target id, given the logits of `ids` alone."""
        full = np.full(self.config.vocab_size, -np.inf, np.float32)
        full[slice(None) if ids is None else ids.numpy()] = logits.numpy()
        return full


def kept_ids(offsets):
    return None if offsets is None else offsets + torch.arange(len(offsets))
