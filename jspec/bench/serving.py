"""Time the server against `LLM.generate`, and a cached prefix against a new one."""

import contextlib
import json
import secrets
import socket
import statistics
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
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
    with LLM(**sizes | engine_keywords(flags)) as llm, ThreadPoolExecutor(count) as clients:
        llm.warm_up(params := SamplingParams(**options))
        plan = engine_of(llm).plan
        prompts = [encode_prompt(plan, PROMPTS[n % len(PROMPTS)][1]) for n in range(count)]

        # Each turn has a salt of its own, and so finds no prefix of another's.
        def generate() -> float:
            salt = {"cache_salt": secrets.token_hex()}
            inputs = [{"prompt_token_ids": prompt, **salt} for prompt in prompts]
            return _seconds(lambda: llm.generate(inputs, params, use_tqdm=False))

        def serve(*, stream: bool) -> float:
            body = options | {"stream": stream, "cache_salt": secrets.token_hex()}
            with _serving(llm, count) as post:
                return _seconds(lambda: list(clients.map(post, prompts, [body] * count)))

        turns = [
            {
                "LLM.generate": generate(),
                "server": serve(stream=False),
                "server, streamed": serve(stream=True),
            }
            for _ in range(flags["turns"])
        ]
        medians = {name: statistics.median(turn[name] for turn in turns) for name in turns[0]}
        for name, seconds in medians.items():
            rate = count * flags["max_tokens"] / seconds
            print(f"{name:<18}{rate:8.1f} tokens/s  {medians['LLM.generate'] / seconds:.2f}x")

        first, brief = long_prompt(plan, length), options | {"max_tokens": 1}
        second = first[:-_ENDING] + first[: -_ENDING - 1 : -1]
        with _serving(llm, count) as post:
            new, cached = (_seconds(partial(post, prompt, brief)) for prompt in (first, second))
        print(f"first token: {new:.2f} s new, {cached:.2f} s cached  {new / cached:.1f}x")
    return 0


@contextlib.contextmanager
def _serving(llm: LLM, max_queued: int) -> Iterator[Callable[[list[int], dict[str, Any]], None]]:
    """A server on loopback, and the way to post a prompt and its options to it."""
    service = Service(engine_of(llm), ["model"], Dialect(), [], max_queued)
    server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning"))
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as port, ThreadPoolExecutor(1) as thread:
        url = f"http://127.0.0.1:{port.getsockname()[1]}/v1/completions"

        def post(prompt: list[int], options: dict[str, Any]) -> None:
            body = json.dumps({"prompt": prompt, **options}).encode()
            request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
            with client.open(request) as reply:
                reply.read()

        thread.submit(server.run, [port])
        try:
            post([0], {"max_tokens": 1})  # It is up once it has answered.
            yield post
        finally:
            server.should_exit = True
            service.driver.stop()


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    keep_torch_out()
    sys.exit(main())
