"""Each drafter's arithmetic in plain torch, over the whole text for every draft."""

import torch
import transformers
from torch.nn.functional import linear, pad, silu
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from tests.learned.checkpoints import describe, layer_prefix, medusa_names, read_tensors
from tests.learned.configs import mask_token
from tests.learned.layouts import EPS, LAYOUTS
from tests.learned.target import Target, kept_ids


class Restated:
    """`tokens` ends with the anchor; `drafts` are the round's drafts so far, as target ids."""

    def __init__(self, folder, name, target_folder, shift_tap=False):
        self.layout = layout = describe(folder)
        assert (layout.method, layout.format) == (LAYOUTS[name].method, LAYOUTS[name].format)
        self.weights, self.target = read_tensors(folder), Target(target_folder)
        self.embedding = self.weights.get("embed_tokens.weight", self.target.embedding)
        self.head = self.weights.get("lm_head.weight", self.target.head)
        self.ids = self.weights.get("token_map", kept_ids(self.weights.get("d2t")))
        depth = self.target.config.num_hidden_layers
        self.taps = list(layout.taps(depth)) or [depth + 1]
        if shift_tap:
            self.taps[-1] += -1 if self.taps[-1] else 1
        rope = {"rope_type": "default", "rope_theta": layout.rope_theta or 10000.0}
        self.rotary = LlamaRotaryEmbedding(
            transformers.LlamaConfig(
                head_dim=layout.head_dim,
                max_position_embeddings=128,
                rope_parameters=rope | (layout.rope_scaling or {}),
            )
        )

    @torch.no_grad()
    def logits(self, tokens, drafts):
        """For the draft that follows `drafts`, by target id."""
        features = self.target.features(tokens, self.taps)
        if self.layout.method == "medusa":
            return self.target.spread(self._medusa(features[-1], len(drafts)), self.ids)
        if not self.layout.block_size:
            return self.target.spread(self._eagle(features, [*tokens[1:], *drafts]), self.ids)

        layout, (slots, previous) = self.layout, self._slots(tokens, drafts)
        logits = self.head @ slots[-1] * layout.output_multiplier
        if cap := layout.final_logit_softcapping:
            logits = cap * torch.tanh(logits / cap)
        if layout.markov_rank:
            logits += self._linear("markov_head.markov_w2", self._markov(slots, previous))
        if not layout.conv_kernel_size:
            return self.target.spread(logits, self.ids)
        best, candidates = logits.topk(layout.selector_top_k)
        query = self._linear("candidate_selector.hidden_projection", slots[-1])
        query *= self.weights["candidate_selector.predecessor_codebook"][previous[-1]]
        best += self.weights["candidate_selector.successor_codebook"][candidates] @ query
        return self.target.spread(best, candidates)

    @torch.no_grad()
    def confidence(self, tokens, drafts):
        slots, previous = self._slots(tokens, drafts)
        inputs = [slots[-1]]
        if self.layout.confidence_head_with_markov:
            inputs.append(self.weights["markov_head.markov_w1.weight"][previous[-1]])
        return self._linear("confidence_head.proj", torch.cat(inputs)).sigmoid().item()

    def _linear(self, name, x):
        return linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, name, x):
        return self.weights[f"{name}.weight"] * x / (x.square().mean(-1, True) + EPS).sqrt()

    def _mlp(self, prefix, x):
        gate, up = (self._linear(f"{prefix}mlp.{part}_proj", x) for part in ("gate", "up"))
        return self._linear(f"{prefix}mlp.down_proj", silu(gate) * up)

    def _attend(self, prefix, rows, visible):
        """Row t is at position t. The last `len(visible)` rows ask."""
        layout = self.layout
        cos, sin = (part[0] for part in self.rotary(rows, torch.arange(len(rows))[None]))

        def project(part):
            x = self._linear(f"{prefix}self_attn.{part}_proj", rows)
            x = x.unflatten(1, (-1, layout.head_dim)).transpose(0, 1)
            x = x.repeat_interleave(layout.heads // len(x), 0)
            if part == "v":
                return x
            if layout.qk_norm:
                x = self._norm(f"{prefix}self_attn.{part}_norm", x)
            low, high = x.chunk(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        scores = project("q")[:, -len(visible) :] @ project("k").mT * layout.head_dim**-0.5
        mixed = scores.masked_fill(~visible, -torch.inf).softmax(-1) @ project("v")
        return self._linear(f"{prefix}self_attn.o_proj", mixed.transpose(0, 1).flatten(1))

    def _medusa(self, state, head):
        blocks, output = medusa_names(self.layout, head)
        for block in blocks:
            state = state + silu(self._linear(block, state))
        return self._linear(output, state)

    def _eagle(self, features, following):
        """Row t pairs a feature with `following[t]`. Past the target's, features are fed back."""
        layout = self.layout
        if layout.norm_before_fc:
            features = self._norm("input_norm", features)
        if layout.fc_norm:
            parts = enumerate(features.chunk(len(self.taps), -1))
            features = torch.cat([self._norm(f"fc_norm.{j}", part) for j, part in parts], -1)
        if layout.method == "eagle3" and layout.tapped != ():
            features = self._linear("fc", features)
        embedded = self.embedding[torch.tensor(following)]
        while True:
            state = self._eagle_layers(embedded[: len(features)], features)[-1:]
            output = self._norm("norm", state) if layout.method == "eagle3" else state
            if len(features) == len(following):
                return self.head @ output[0]
            features = torch.cat([features, output if layout.norm_output else state])

    def _eagle_layers(self, embedded, x):
        layout, positions = self.layout, torch.arange(len(x))
        distance = positions[:, None] - positions
        for index in range(layout.layers):
            prefix = layer_prefix(layout, index)
            if index:
                rows = self._norm(f"{prefix}input_layernorm", x)
            elif layout.method == "eagle":
                rows = x = self._linear("fc", torch.cat([embedded, x], -1))
            else:
                normed = self._norm(f"{prefix}hidden_norm", x)
                rows = torch.cat([self._norm(f"{prefix}input_layernorm", embedded), normed], -1)
                x = normed if layout.norm_before_residual else x
            reach = layout.window if index in layout.sliding else len(x)
            x = x + self._attend(prefix, rows, (distance >= 0) & (distance < reach))
            x = x + self._mlp(prefix, self._norm(f"{prefix}post_attention_layernorm", x))
        return x

    def _slots(self, tokens, drafts):
        """The block's outputs up to the slot for this draft, and the token that each follows."""
        layout, anchor = self.layout, tokens[-1]
        assert len(drafts) < layout.num_drafts
        context = self._linear("fc", self.target.features(tokens, self.taps))
        context = self._norm("hidden_norm", context)
        block = [anchor] + [mask_token(self.target.config)] * (layout.block_size - 1)
        x = self.embedding[torch.tensor(block)] * layout.input_embedding_scale
        for index in range(layout.layers):
            prefix, visible = layer_prefix(layout, index), self._block_mask(index, len(context))
            name, normed = f"{prefix}attention_conv", self._norm(f"{prefix}input_layernorm", x)
            rows = torch.cat([context, self._convolve(name, 0, normed, normed)])
            x = x + self._convolve(name, 1, normed, self._attend(prefix, rows, visible))
            name, normed = f"{prefix}mlp_conv", self._norm(f"{prefix}post_attention_layernorm", x)
            rows = self._convolve(name, 0, normed, normed)
            x = x + self._convolve(name, 1, normed, self._mlp(prefix, rows))
        # speculators steps a recurrent head over the anchor's slot even where it predicts nothing.
        previous = [anchor] * (1 if layout.sample_from_anchor else 2) + list(drafts)
        return self._norm("norm", x)[: len(previous)], torch.tensor(previous)

    def _block_mask(self, index, start):
        layout, sliding = self.layout, index in self.layout.sliding
        keys = torch.arange(start + layout.block_size)
        distance = keys[start:, None] - keys
        visible = torch.ones_like(distance, dtype=torch.bool)
        causal = sliding and not layout.sliding_window_non_causal
        if causal if layout.is_causal is None else layout.is_causal:
            visible &= distance >= 0
        if sliding and layout.format == "speculators":
            visible &= keys >= start - layout.window
        elif sliding:
            visible &= distance.abs() < layout.window
        return visible

    def _convolve(self, name, side, normed, y):
        """DFlash2's filter before (side 0) or after (1) a sublayer whose input is `normed`."""
        size, group = self.layout.conv_kernel_size, self.layout.conv_group_size
        if not size:
            return y
        change = self._linear(f"{name}.kernel_projection", normed).unflatten(1, (2, size, -1))
        kernel = self.weights[f"{name}.base_kernel"] + change.repeat_interleave(group, -1)
        return sum(kernel[:, side, o] * pad(y, (0, 0, o, 0))[: len(y)] for o in range(size))

    def _markov(self, slots, previous):
        codes = self.weights["markov_head.markov_w1.weight"][previous]
        if self.layout.markov_head_type == "vanilla":
            return codes[-1]
        if self.layout.markov_head_type == "gated":
            gate = self._linear("markov_head.gate_proj", torch.cat([slots[-1], codes[-1]]))
            return gate.sigmoid() * codes[-1]
        state = torch.zeros(self.layout.markov_rank)
        for slot, code in zip(slots, codes, strict=True):
            joint = self._linear("markov_head.joint_proj", torch.cat([state, code, slot]))
            keep, fresh, output = joint.chunk(3)
            state = torch.lerp(fresh.tanh(), state, keep.sigmoid())
        return output.tanh()
