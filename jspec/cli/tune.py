"""Time every candidate of a set-up's kernels on this machine's device, and keep the fastest.

Give the engine's flags as you will run it. Later starts use the winners.
"""

from collections.abc import Sequence
from typing import Any

from jspec.api.config import EngineConfig
from jspec.cli.flags import Parser, engine_keywords, run_command
from jspec.engine.full_tuning import search, survey
from jspec.engine.tuning import read_store, unwritable
from jspec.executor.cluster import may_span_hosts
from jspec.executor.disk_cache import cache_folder
from jspec.pallas_kernels.tuning.search import Result
from jspec.pallas_kernels.tuning.store import Findings, Store
from jspec.utils.child import Child
from jspec.utils.console import align
from jspec.utils.errors import SetupError


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("jspec tune", __doc__)
    parser.add_engine_flags()
    return run_command(lambda: _tune(parser.read(argv)))


def _tune(flags: dict[str, Any]) -> int:
    config = EngineConfig.from_keywords(engine_keywords(flags))
    if may_span_hosts(config) or config.distributed_executor_backend == "ray":
        raise SetupError(
            "jspec tune runs on one host. Leave out nnodes and distributed_executor_backend: a "
            "set-up of several hosts is tuned when it starts."
        )
    with Child() as child:
        if (setup := child.call(survey, config)) is None:
            print("There is nothing to tune: only a GPU or a TPU has kernels to choose from.")
            return 0
        store, failed = Store(cache_folder(), setup.device_kind), False
        winners = read_store(store).winners
        _keep(store, Findings())  # Fail before the search.
        print(f"Tuning {len(setup.problems)} shapes on the {setup.device_kind}.", flush=True)
        for name, result in search(child, config, setup, winners):
            print(f"\n{name}", *_table(result), sep="\n  ", flush=True)
            _keep(store, Findings({name: result}))
            failed |= result.winner is None
    _keep(store, Findings(setups=[setup.name]))
    print(f"\nThe winners are in {store.url}.")
    return int(failed)


def _keep(store: Store, findings: Findings) -> None:
    try:
        store.add(findings)
    except Exception as error:  # Each object store has its own.
        raise SetupError(unwritable(store, error)) from error


def _table(result: Result) -> list[str]:
    """Each candidate's time, and its speed against the first's."""
    first = next(iter(result.seconds.values()), 0)
    rows = [
        [
            name,
            f"{seconds * 1e6:,.1f} us",
            f"{first / seconds:.2f}x",
            "won" * (name == result.winner),
        ]
        for name, seconds in result.seconds.items()
    ]
    dropped = [f"{name} was dropped: {reason}" for name, reason in result.dropped.items()]
    return [*map(str.rstrip, align(rows)), *dropped]
