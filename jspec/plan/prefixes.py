"""How a set-up can reuse the prefixes of earlier requests."""

from typing import Literal

import jax

from jspec.api.config import EngineConfig
from jspec.drafters import Drafter
from jspec.layers import CacheLayout
from jspec.layers.delta_net import is_recurrent
from jspec.models import Model
from jspec.utils.console import notice

Reuse = Literal["pages", "snapshots"] | None


def plan_reuse(config: EngineConfig, target: Model, drafter: Drafter, layout: CacheLayout) -> Reuse:
    if config.enable_prefix_caching is False:
        return None
    theirs = config.speculative_config and config.speculative_config.model
    if isinstance(theirs, Drafter) and not theirs.shares_prefixes:
        if config.enable_prefix_caching:
            notice(
                f"Prefixes are not cached, because {type(theirs).__name__} may need to observe "
                "every token. If it does not, set its shares_prefixes to True."
            )
        return None
    caches = jax.eval_shape(lambda: (target.init_cache(layout), drafter.init_state(layout)))
    return "snapshots" if is_recurrent(caches) or layout.window_pages else "pages"
