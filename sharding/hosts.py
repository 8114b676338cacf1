"""Joins processes with `jax.distributed`, and passes messages between them."""

import itertools
import zlib
from typing import Any

import jax
from jax._src import distributed  # The coordinator's store has no public name.

_HEARTBEAT_SECONDS = 20  # JAX ends every process this long after one has fallen silent.
_FOREVER_MS = 2**31 - 1
_channels = itertools.count()


def join(address: str | None, count: int | None, rank: int | None) -> None:
    """With no address, JAX finds the others through Slurm, Kubernetes or a TPU pod's metadata."""
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    jax.distributed.initialize(
        address,
        count,
        rank,
        cluster_detection_method="deactivate" if address else None,
        coordinator_bind_address=address if str(address).startswith("127.") else None,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
    )


class Channel:
    """Ordered messages through the coordinator's store. Every process must make its channels in
    the same order. Waiting costs nothing, where a collective would spin or time out."""

    def __init__(self) -> None:
        self.rank, self.count = jax.process_index(), jax.process_count()
        self._store: Any = distributed.global_state.client
        self._name = f"jspec/{next(_channels)}"
        self._sent = itertools.count()
        self._received = [itertools.count() for _ in range(self.count)]

    def send(self, message: bytes) -> None:
        """To every other process."""
        number, packed = next(self._sent), zlib.compress(message, 1)
        for other in set(range(self.count)) - {self.rank}:
            self._store.key_value_set_bytes(f"{self._name}/{self.rank}-{other}-{number}", packed)

    def receive(self, sender: int) -> bytes:
        key = f"{self._name}/{sender}-{self.rank}-{next(self._received[sender])}"
        packed = self._store.blocking_key_value_get_bytes(key, _FOREVER_MS)
        self._store.key_value_delete(key)
        return zlib.decompress(packed)

    def exchange(self, message: str) -> list[str]:
        """Every process's message, by rank."""
        self.send(message.encode())
        return [message if r == self.rank else self.receive(r).decode() for r in range(self.count)]
