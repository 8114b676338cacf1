"""llama.cpp as a contender: its server, on a loopback port, given token ids."""

import atexit
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from jspec.bench.backend import Contender, Job, Mark, Run, Withdrawn

_HOST = "127.0.0.1"
# What /proc/cpuinfo calls an instruction set, and what llama.cpp calls it.
_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_bf16": "AVX512_BF16",
    "asimd": "NEON",
}


class LlamaCpp(Contender):
    """`files` are the target's, then the drafter's if any. `seconds` is for all that it does."""

    def __init__(
        self, server: str, files: list[Path], dtype: str, context: int, drafts: int, seconds: float
    ) -> None:
        self._sizes = [file.stat().st_size for file in files]
        self._limit, self._left, self._peak = seconds, seconds, 0
        with socket.create_server((_HOST, 0)) as probe:
            self._port = probe.getsockname()[1]
        # Room for the drafts of the last round, which it would otherwise refuse.
        flags = f"--host {_HOST} --port {self._port} --offline --parallel 1 --cache-ram 0"
        flags += f" --threads {_cores()} --ctx-size {context + drafts + 2} --verbosity 4"
        if dtype == "float32":  # Its cache would have 16 bits.
            flags += " --cache-type-k f32 --cache-type-v f32 --flash-attn off"
        command = [server, "--model", str(files[0]), *flags.split()]
        for file in files[1:]:
            command += ["--model-draft", str(file), "--spec-type", "draft-simple"]
            command += ["--spec-draft-n-max", str(drafts)]
        self._log = files[0].with_name(f"server-{os.getpid()}.log")
        with self._log.open("w") as log:
            self._server = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        atexit.register(self.close)
        with self._limited() as deadline:
            while not self._ready(deadline):
                time.sleep(0.1)

    def run(self, job: Job) -> Run:
        """The times are the server's own, so HTTP does not count against it."""
        [request] = job.requests
        body = {
            "prompt": request.prompt,
            "n_predict": request.max_tokens,
            "temperature": 0,
            "samplers": ["top_k"],
            "top_k": 1,
            "cache_prompt": False,
            "return_tokens": True,
        }
        with self._limited() as deadline:
            answer = self._ask("/completion", body, deadline)
        self._peak = max(self._peak, psutil.Process(self._server.pid).memory_info().rss)
        tokens, timings = answer["tokens"], answer["timings"]
        rounds = len(tokens) - timings.get("draft_n_accepted", 0)
        read = rounds * self._sizes[0] + timings.get("draft_n", 0) * self._sizes[-1]
        first = Mark(timings["prompt_ms"] / 1e3, 1, 1, self._sizes[0])
        last = Mark(first.seconds + timings["predicted_ms"] / 1e3, len(tokens), rounds, read)
        return Run([tokens], first, last, rounds)

    def memory(self) -> dict[str, int]:
        return {"weights": sum(self._sizes), "cache": 0, "peak": self._peak}

    def notes(self) -> list[str]:
        cpu = Path("/proc/cpuinfo")
        return describe_build(self._logged(), cpu.read_text() if cpu.exists() else "")

    def close(self) -> None:
        self._server.kill()
        self._server.wait()

    @contextlib.contextmanager
    def _limited(self) -> Iterator[float]:
        """Gives the deadline, and spends the time that passes. Any failure ends the server."""
        deadline = time.monotonic() + self._left
        try:
            yield deadline
        except (OSError, http.client.HTTPException) as error:
            self.close()
            if isinstance(error, TimeoutError):
                raise Withdrawn(
                    f"it ran past its {self._limit:g} s. Raise --llama-cpp-seconds."
                ) from error
            ending = " / ".join(self._logged().strip().splitlines()[-3:])
            raise Withdrawn(f"its server failed ({error}). Its log ends: {ending}") from error
        self._left = deadline - time.monotonic()

    def _ready(self, deadline: float) -> bool:
        if self._server.poll() is not None:
            raise ChildProcessError(f"exit status {self._server.returncode}")
        with contextlib.suppress(ConnectionError):
            return bool(self._ask("/health", None, deadline))
        return False

    def _ask(self, path: str, body: dict[str, Any] | None, deadline: float) -> dict[str, Any]:
        if (seconds := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        with contextlib.closing(http.client.HTTPConnection(_HOST, self._port, seconds)) as link:
            link.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = link.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise ConnectionError(response.read().decode(errors="replace")[:200])
            return json.load(response)

    def _logged(self) -> str:
        return self._log.read_text(errors="replace")


def describe_build(log: str, cpuinfo: str) -> list[str]:
    """Its `system_info`, and a warning if it leaves out vector instructions that the CPU has."""
    if not (found := re.search(r"system_info: .*", log)):
        return ["WARNING: llama.cpp logged no system_info, so its instructions are unchecked."]
    used, present = re.findall(r"(\w+) = 1\b", found[0]), cpuinfo.split()
    missing = [name for flag, name in _INSTRUCTIONS.items() if flag in present and name not in used]
    warning = (
        f"WARNING: this llama.cpp was built without {', '.join(missing)}, which this CPU has. It "
        "may be several times slower than it should be. Build it with -DGGML_NATIVE=ON."
    )
    return [f"llama.cpp's {found[0].strip(' |')}", *[warning] * bool(missing)]


def _cores() -> int:
    """Those that this process may use, which is how many threads XLA starts."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
