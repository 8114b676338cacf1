"""Starts an engine, alone or as one host of several."""

import os
import traceback

from jspec.api.config import EngineConfig
from jspec.engine.engine import Engine
from jspec.executor.cluster import join_cluster
from jspec.plan import make_plan


def start_engine(config: EngineConfig) -> Engine | None:
    """On any host but the first, this returns None once that one has closed its engine."""
    cluster = join_cluster(config)
    if cluster is None:
        return Engine(make_plan(config))
    try:
        engine = Engine(cluster.plan(config), cluster)
    except BaseException:
        cluster.leave()
        raise
    if cluster.leads:
        return engine
    try:
        engine.runner.follow()
    except BaseException:
        # An orderly exit would wait for the other hosts, which are waiting for this one.
        traceback.print_exc()
        os._exit(1)
    cluster.leave()
    return None
