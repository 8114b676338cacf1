"""GLM-5: DeepSeek-V3 with sparse attention. Most layers reuse an earlier one's selection."""

from typing import Any

from jspec.layers import Indexer, Placement, Rope
from jspec.models._model import Config
from jspec.models.deepseek_v3 import DeepSeekHead
from jspec.models.glm4_moe_lite import GLM4MoELite
from jspec.utils.errors import SetupError


def indexer_sizes(config: Config) -> dict[str, Any]:
    return {
        "embed": config.hidden_size,
        "query_rank": config.q_lora_rank,
        "heads": config.index_n_heads,
        "head_dim": config.index_head_dim,
        "limit": config.index_topk,
    }


class GLMSparse(GLM4MoELite):
    indexer_interleaves = True

    def reusing(self, config: Config) -> list[bool]:
        """Whether each layer takes its selection from an earlier one."""
        if config.indexer_types[0] != "full":
            raise SetupError("The first of indexer_types must be 'full'. Correct config.json.")
        return [kind == "shared" for kind in config.indexer_types[: config.num_hidden_layers]]

    def attention_options(self, config: Config, place: Placement, index: int) -> dict[str, Any]:
        # The MTP head has an indexer. The "layer" after it is its own next step.
        shared = self.reusing(config)
        shared += [False, bool(getattr(config, "index_share_for_mtp_iteration", False))]
        return super().attention_options(config, place, index) | {
            "indexer": None if shared[index] else self.make_indexer(config, place),
            "shares": shared[index + 1],
        }

    def make_indexer(self, config: Config, place: Placement) -> Indexer:
        interleaved = getattr(config, "indexer_rope_interleave", self.indexer_interleaves)
        return Indexer(
            place,
            **indexer_sizes(config),
            rope=Rope.from_parameters(
                config.rope_parameters, config.qk_rope_head_dim, interleaved=interleaved
            ),
        )

    def make_mtp_head(self, config: Config, place: Placement) -> DeepSeekHead | None:
        head = super().make_mtp_head(config, place)
        if head and getattr(config, "index_share_for_mtp_iteration", False):
            head.selected = self.make_indexer(config, place).limit
        return head


ARCHITECTURE = GLMSparse
