"""Draft logits from the `speculators` and `dflash` packages, which read the folder themselves."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn.functional import pad

from tests.learned.checkpoints import read_tensors
from tests.learned.target import Target, kept_ids

_BORROWED = {"embed_tokens", "lm_head", "verifier_lm_head", "verifier_norm"}


def load_with_speculators(folder, target_folder=None):
    """The package's model. Its target is `target_folder`, or else the one the config names."""
    # Only this module needs openai and datasets, and the models take just a type alias from it.
    sys.modules.setdefault("speculators.train.data", SimpleNamespace(BatchType=dict))
    speculators = pytest.importorskip("speculators")
    pytest.importorskip("loguru").logger.disable("speculators")

    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    if target_folder is not None:
        config.speculators_config.verifier.name_or_path = str(target_folder)
    if config.speculators_model_type == "dspark" and "sample_from_anchor" not in _config(folder):
        # The key is newer than some checkpoints, and its default is not how those were trained.
        drafts = config.speculators_config.proposal_methods[0].speculative_tokens
        config.sample_from_anchor = drafts != config.block_size - 1
    model = speculators.SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32)

    stored, wanted = set(read_tensors(folder)), set(model.state_dict())
    missing = {name for name in wanted - stored if name.split(".")[0] not in _BORROWED}
    assert not missing, f"missing: {missing}"
    if "embed_tokens.weight" not in stored:  # It looks for NaN, in memory that nothing has set.
        model._load_verifier_weights(overwrite_embed_tokens=True)
    assert stored <= wanted, f"unexpected: {stored - wanted}"
    return model.eval()


def _load_with_dflash(folder):
    package = pytest.importorskip("dflash.model")
    kind = getattr(package, _config(folder)["architectures"][0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    return model.eval()


def _config(folder):
    return json.loads((Path(folder) / "config.json").read_text())


class Packaged:
    """As `Restated`. Loading fails if the package finds a tensor missing or unexpected."""

    def __init__(self, folder, name, target_folder):
        self.kind = _config(folder).get("speculators_model_type")
        if self.kind:
            self.model = load_with_speculators(folder, target_folder)
        else:
            self.model = _load_with_dflash(folder)
        self.target, self.ids = Target(target_folder), kept_ids(getattr(self.model, "d2t", None))

    @torch.no_grad()
    def logits(self, tokens, drafts):
        if self.kind is None:
            return self._zlab(tokens, drafts)
        if self.kind == "eagle3":
            return self.target.spread(self._eagle3(tokens, drafts), self.ids)
        if self.kind == "dspark":
            return self.target.spread(self._dspark(tokens, drafts)[0], self.ids)
        model, (batch, slot) = self.model, self._one_block(tokens, drafts)
        hidden, logits, _, _, positions = model._backbone_forward(**batch)
        if self.kind == "dflash":
            return self.target.spread(logits[0, slot], self.ids)
        previous = model._predecessor_ids(batch["input_ids"], positions)
        candidates, scores = model.candidate_selector.select(logits, hidden, previous)
        return self.target.spread(scores[0, slot], candidates[0, slot])

    @torch.no_grad()
    def confidence(self, tokens, drafts):
        return self._dspark(tokens, drafts)[1].sigmoid().item()

    def _features(self, tokens, length):
        """Zeros stand for the positions that the target has not run on."""
        features = self.target.features(tokens, self.model.target_layer_ids)
        return pad(features, (0, 0, 0, length - len(features)))[None]

    def _eagle3(self, tokens, drafts):
        """In the trainer's unrolled pass, the row before the anchor makes one draft a step."""
        following, steps = torch.tensor([[*tokens[1:], *drafts]]), []
        features, document = self._features(tokens, following.shape[1]), torch.zeros_like(following)
        with self.model.lm_head.register_forward_hook(lambda *call: steps.append(call[-1])):
            self.model(features, following, document, ttt_steps=len(drafts) + 1)
        return steps[-1][0, len(tokens) - 2]

    def _one_block(self, tokens, drafts):
        """A training batch in which only the anchor may start a block, and this draft's slot."""
        ids = torch.tensor([[*tokens, *drafts] + [0] * (self.model.block_size - len(drafts))])
        batch = {
            "hidden_states": self._features(tokens, ids.shape[1]),
            "input_ids": ids,
            "loss_mask": torch.arange(ids.shape[1])[None] == len(tokens) - 1,
            "verifier_last_hidden_states": torch.zeros(*ids.shape, self.model.hidden_size),
            "document_ids": torch.zeros_like(ids),
            "max_anchors": 1,
        }
        return batch, len(drafts) + (not self.model.config.sample_from_anchor)

    def _dspark(self, tokens, drafts):
        """The biased logits and the confidence leave the model only as arguments to its loss."""
        batch, slot = self._one_block(tokens, drafts)
        with mock.patch("speculators.models.dspark.core.compute_metrics") as loss:
            loss.return_value = None, None
            self.model(**batch)
        logits, _, confidence = loss.call_args.args[:3]
        return logits[0, slot], None if confidence is None else confidence[0, slot]

    def _zlab(self, tokens, drafts):
        model, target, package = self.model, self.target, sys.modules["dflash.model"]
        block = torch.tensor([[tokens[-1]] + [model.mask_token_id] * (model.block_size - 1)])
        scale = package._draft_value(model.config, "input_embedding_scale", 1.0)
        features = package.extract_context_feature(target.states(tokens), model.target_layer_ids)
        hidden = model(
            position_ids=torch.arange(len(features) + model.block_size)[None],
            noise_embedding=package._raw_input_embeddings(target.model, block, scale),
            target_hidden=features[None],
        )[:, len(drafts) + 1, None]
        if not hasattr(model, "candidate_selector"):
            return target.spread(model.compute_logits(hidden, target.model.lm_head)[0, 0])
        previous = torch.tensor([[*tokens, *drafts][-1]])
        # The selector returns probabilities, so its scores are read on their way to the softmax.
        with mock.patch.object(package, "_sampling_probs", wraps=package._sampling_probs) as spy:
            _, candidates, _ = model.propose(hidden, previous, target.model.lm_head, 1.0)
        return target.spread(spy.call_args.args[0][0, 0], candidates[0, 0])
