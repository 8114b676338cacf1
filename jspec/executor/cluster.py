"""Several hosts. The first schedules; the others load their shards and repeat its device calls."""

import contextlib
import io
import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
from jax._src.xla_bridge import backends_are_initialized

from jspec.api.config import EngineConfig
from jspec.plan import Plan, make_plan
from jspec.plan.hardware import Hardware, claim_memory
from jspec.sampling.custom import UserFunction
from jspec.sharding import Channel, join
from jspec.utils.errors import JspecError, SetupError

_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")
# All that a message may refer to. Anything else in a pickle could run code.
_SHIPPED = {
    "jspec.decode.burst": {"burst", "draft"},
    "jspec.decode.prefill": {"catch_up"},
    "jspec.decode.state": {"DecodeBatch", "PrefillBatch", "StepFlags"},
    "jspec.drafters.base": {"Proposal"},
    "jspec.sampling.bans": {"Bans"},
    "jspec.sampling.custom": {"Custom"},
    "jspec.sampling.masks": {"GrammarMasks"},
    "jspec.sampling.penalties": {"Penalties"},
    "jspec.sampling.state": {"SamplingFlags", "SamplingInputs", "SamplingTensors"},
    "jspec.executor.blanks": {"Blank"},
    "jspec.drafters.suffix": {"CorpusUpdate"},
    "jspec.executor.compiler": {"ProgramKey"},
    "jspec.executor.state_ops": set(
        "allocate copy_slot write_corpus write_sequence NewSequence".split()
    ),
    "jspec.scheduler.batch": {"Capacity"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
}


class Cluster:
    def __init__(self, joined_here: bool) -> None:
        self._channel, self._joined_here = Channel(), joined_here
        self.leads = self._channel.rank == 0
        self._functions: tuple[UserFunction, ...] = ()

    def plan(self, config: EngineConfig) -> Plan:
        """One plan for all: within the least memory that any host has."""
        with self.together():
            hardware = Hardware.find(
                config.gpu_memory_utilization, config.num_devices, everywhere=True
            )
        budgets = self._channel.exchange(str(hardware.budget))
        with self.together():
            plan = make_plan(config, replace(hardware, budget=min(map(int, budgets))))
        if (
            len(set(self._channel.exchange(repr((plan.memory, plan.settings, plan.place.dtype)))))
            > 1
        ):
            raise SetupError("The hosts' plans differ. Give them all the same arguments and files.")
        self._functions = plan.settings.sampling.functions
        return plan

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """What fails on one host is raised on all of them, so that none is left waiting."""
        try:
            yield
        except BaseException as error:
            self._channel.exchange(str(error) or repr(error))
            raise
        if failures := [
            (rank, text) for rank, text in enumerate(self._channel.exchange("")) if text
        ]:
            raise SetupError(*(f"On host {rank}: {text}" for rank, text in failures))

    def from_first(self, message: str) -> str:
        """The first host's message. All have to ask together."""
        return self._channel.exchange(message)[0]

    def announce(self, *call: Any) -> None:
        if self.leads:
            _Pickler(message := io.BytesIO(), self._functions).dump(call)
            self._channel.send(message.getvalue())

    def leave(self) -> None:
        """All part at once. Otherwise JAX would take a host that had finished for a dead one."""
        self.announce()
        if self._joined_here:
            jax.distributed.shutdown()

    def calls(self) -> Iterator[tuple[Any, ...]]:
        """What the first host announces, until that is nothing."""
        while call := _Unpickler(io.BytesIO(self._channel.receive(0)), self._functions).load():
            yield call


class _Pickler(pickle.Pickler):
    """A user's logits processor goes by its number, since every host has its own copy."""

    def __init__(self, file: io.BytesIO, functions: tuple[UserFunction, ...]) -> None:
        super().__init__(file, protocol=4)
        self._functions = functions

    def persistent_id(self, obj: Any) -> int | None:
        return self._functions.index(obj) if isinstance(obj, UserFunction) else None


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, functions: tuple[UserFunction, ...] = ()) -> None:
        super().__init__(file)
        self._functions = functions

    def persistent_load(self, pid: int) -> UserFunction:
        return self._functions[pid]

    def find_class(self, module: str, name: str) -> Any:
        if name not in _SHIPPED.get(module, ()):
            raise JspecError(f"The first host sent {module}.{name}. Run one version on all hosts.")
        return super().find_class(module, name)


def join_cluster(config: EngineConfig) -> Cluster | None:
    """None if the engine runs in this process alone."""
    if config.num_devices == 1 and config.nnodes == 1:
        return None
    if joining := not jax.distributed.is_initialized():
        if (where := _coordinator(config)) is None:
            return None
        check_jax_has_not_started()
        claim_memory(
            config.gpu_memory_utilization, config.num_devices // (where[1] or config.num_devices)
        )
        join(*where)
    asked = config.nnodes > 1 or config.num_devices > jax.local_device_count()
    return Cluster(joining) if asked and jax.process_count() > 1 else None


def may_span_hosts(config: EngineConfig) -> bool:
    """Whether other hosts may be running this same command."""
    return config.num_devices > 1 and _coordinator(config) is not None


def check_jax_has_not_started() -> None:
    if backends_are_initialized():
        raise SetupError(
            "JAX has started on this host alone, so it cannot join the others. Create the LLM "
            "before any other use of JAX."
        )


def _coordinator(config: EngineConfig) -> tuple[str | None, int | None, int | None] | None:
    """Its address, the number of processes and this one's rank. All are None if JAX finds them."""
    if config.nnodes > 1:
        return f"{config.master_addr}:{config.master_port}", config.nnodes, config.node_rank
    address, count, rank = (os.environ.get(name, "") for name in _VARIABLES)
    if not count:
        return (
            (None, None, None)
            if config.distributed_executor_backend == "external_launcher"
            else None
        )
    if not (":" in address and count.isdecimal() and rank.isdecimal() and int(rank) < int(count)):
        raise SetupError(
            f"Set {', '.join(_VARIABLES)} together: to host:port, a count, and a number below it."
        )
    return address, int(count), int(rank)
