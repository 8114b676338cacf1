"""Time the server against `LLM.generate`, and a cached prefix against a new one."""

import json
import socket
import statistics
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn

from jspec.api.sampling_params import SamplingParams
from jspec.bench.prompts import PROMPTS
from jspec.bench.workloads import encode_prompt, long_prompt
from jspec.cli.flags import Parser, engine_keywords, run_command
from jspec.llm import LLM, engine_of
from jspec.loader.hf import keep_torch_out
from jspec.protocol.dialect import Dialect
from jspec.server.app import Service

_ENDING = 16  # Tokens after the prefix.


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser("python -m jspec.bench.serving", __doc__)
    for name, default in {"requests": 8, "max-tokens": 48, "prefix": 1000, "turns": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_engine_flags()
    return run_command(lambda: _bench(parser.read(argv)))


def _bench(flags: dict[str, Any]) -> int:
    count, length = flags["requests"], flags["prefix"] + _ENDING
    sizes = {"max_num_seqs": count, "max_model_len": max(length + 8, flags["max_tokens"] + 256)}
    options = {"temperature": 0, "max_tokens": flags["max_tokens"], "ignore_eos": True}
    with (
        LLM(**sizes | engine_keywords(flags)) as llm,
        socket.create_server(("127.0.0.1", 0)) as port,
    ):
        llm.warm_up(SamplingParams(**options))
        service = Service(engine := engine_of(llm), ["model"], Dialect(), [], count)
        server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning"))
        threading.Thread(target=server.run, args=[[port]], daemon=True).start()
        url = f"http://127.0.0.1:{port.getsockname()[1]}/v1/completions"

        def post(prompt: list[int], **changes: Any) -> None:
            body = json.dumps({"prompt": prompt, **options, **changes}).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                reply.read()

        def generate() -> None:
            engine.stepper.expects_arrivals = False  # As if there were no server.
            llm.generate(prompts, SamplingParams(**options), use_tqdm=False)
            engine.stepper.expects_arrivals = True

        def cold(work: Callable[[], object]) -> float:
            engine.forget()
            engine.runner.allocate()
            engine.runner.wait()
            return _seconds(work)

        prompts = [encode_prompt(engine.plan, PROMPTS[n % len(PROMPTS)][1]) for n in range(count)]
        with ThreadPoolExecutor(count) as clients:
            ways: dict[str, Callable[[], object]] = {
                "LLM.generate": generate,
                "server": lambda: list(clients.map(post, prompts)),
                "server, streamed": lambda: list(
                    clients.map(lambda p: post(p, stream=True), prompts)
                ),
            }
            turns = [list(map(cold, ways.values())) for _ in range(flags["turns"])]
        medians = [statistics.median(times) for times in zip(*turns, strict=True)]
        for name, seconds in zip(ways, medians, strict=True):
            rate = count * flags["max_tokens"] / seconds
            print(f"{name:<18}{rate:8.1f} tokens/s  {medians[0] / seconds:.2f}x")

        first = long_prompt(engine.plan, length)
        second = first[:-_ENDING] + first[: -_ENDING - 1 : -1]
        new = cold(lambda: post(first, max_tokens=1))
        cached = _seconds(lambda: post(second, max_tokens=1))
        print(f"first token: {new:.2f} s new, {cached:.2f} s cached  {new / cached:.1f}x")
        server.should_exit = True
        service.driver.stop()
    return 0


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(main())
