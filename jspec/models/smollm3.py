"""SmolLM3: Llama with no rotary positions in some layers."""

from jspec.layers import Rope
from jspec.models._model import Config
from jspec.models.llama import Llama


class SmolLM3(Llama):
    def make_rope(self, config: Config, head_dim: int, index: int) -> Rope | None:
        # Despite the name, a 1 marks a layer that has rotary positions.
        return super().make_rope(config, head_dim, index) if config.no_rope_layers[index] else None


ARCHITECTURE = SmolLM3
