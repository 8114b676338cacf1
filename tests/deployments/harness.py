"""Runs a deployment's command line as it is written.

Small and whole, its Hub names find tiny checkpoints, and CPU devices stand in for its GPUs. At full
size they find the real configs, and it is planned for GPUs that are absent.
"""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openai
from scipy.special import log_softmax

from jspec import LLM
from jspec.api.config import EngineConfig
from jspec.cli.flags import engine_keywords
from jspec.cli.serve import _parser
from jspec.plan import make_plan
from jspec.plan.hardware import Hardware
from jspec.protocol.dialect import Dialect
from tests import tiny
from tests.compiled.gpus import GPUS, absent_gpu

ROOT = str(Path(__file__).parents[2])
PROMPTS = [tiny.prompt(40), tiny.prompt(7)]
TOKENS = 20


class Answer(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float] | None
    accepted: int
    rejected: int


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def keywords(line):
    """Those that `jspec serve` gives to `LLM`."""
    flags = _parser().read(shlex.split(line))
    Dialect.from_flags(flags)
    return engine_keywords({"model": flags["target"], **flags})


def full_size(given, gpu, hub, folders=()):
    """`gpu` is one to compile for, or a name for `--hardware`. `folders` replace real configs."""
    config = EngineConfig.from_keywords(given | {"load_format": "dummy", "download_dir": None})
    for name in filter(None, [config.model, getattr(config.speculative_config, "model", None)]):
        hub(name, dict(folders).get(name) or tiny.CONFIGS / name.replace("/", "--"))
    count, share = config.num_devices, config.gpu_memory_utilization
    if gpu in GPUS:
        return make_plan(config, absent_gpu(gpu, count, share))
    return make_plan(config, Hardware.named(f"{count}x{gpu}", share))


def complete(line):
    """In this process, and two at a time, which is much quicker than starting a server."""
    with LLM(**keywords(line) | {"max_num_seqs": 2, "max_num_batched_tokens": 64}) as llm:
        outputs = tiny.run(llm, PROMPTS, tiny.params(TOKENS, logprobs=0))
    return [
        Answer(
            prompt,
            output.token_ids,
            [step[t].logprob for step, t in zip(output.logprobs, output.token_ids, strict=True)],
            output.speculation.accepted,
            output.speculation.drafted - output.speculation.accepted,
        )
        for prompt, output in zip(PROMPTS, outputs, strict=True)
    ]


def assert_follows(oracle, answers, bound=None, accepted=(0.25, 0.8)):
    """With no `bound`, the tokens are the oracle's. With one, in nats, each is within it of the
    oracle's best, and so is its log-probability of the oracle's. About half the drafts stayed."""
    for prompt, tokens, logprobs, *_ in answers:
        exact = log_softmax(oracle.logits(prompt + tokens)[len(prompt) - 1 : -1], -1)
        own = exact[np.arange(len(tokens)), tokens]
        if bound or logprobs:
            np.testing.assert_allclose(logprobs, own, atol=bound or 1e-4)
        assert (exact.max(-1) - own).max() <= (bound or 0)
    kept, lost = (sum(getattr(a, count) for a in answers) for count in ("accepted", "rejected"))
    if accepted:
        assert accepted[0] < kept / (kept + lost) < accepted[1]


class Server(NamedTuple):
    client: openai.OpenAI
    name: str
    log: Path

    def complete(self, prompts, tokens=TOKENS, logprobs=None):
        """All at once, each on its own connection. Log-probabilities take one more program."""

        def one(prompt):
            options = {"max_tokens": tokens, "temperature": 0, "logprobs": logprobs}
            extra = {"ignore_eos": True, "return_token_ids": True}
            reply = self.client.completions.create(
                model=self.name, prompt=prompt, extra_body=extra, **options
            )
            [choice], drafts = reply.choices, reply.usage.completion_tokens_details
            assert len(choice.token_ids) == tokens
            counts = drafts.accepted_prediction_tokens, drafts.rejected_prediction_tokens
            return Answer(
                prompt,
                choice.token_ids,
                choice.logprobs and choice.logprobs.token_logprobs,
                *counts,
            )

        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(one, prompts))

    def assert_chats(self, *, tools=False):
        """Through its parsers. A random model calls nothing, so all that it says must come back."""
        offered = {"tools": [{"type": "function", "function": {"name": "f"}}]} if tools else {}
        [choice] = self.client.chat.completions.create(
            model=self.name,
            messages=[{"role": "user", "content": "abc"}],
            max_tokens=6,
            temperature=0,
            extra_body={"return_token_ids": True},
            **offered,
        ).choices
        said = getattr(choice.message, "reasoning", "") + (choice.message.content or "")
        assert said.strip() == tiny.tokenizer().decode(choice.token_ids).strip() != ""


@contextlib.contextmanager
def server(line, folder, hosts=1, slots=1):
    """`jspec serve`, as a process on each host. All must end cleanly on SIGTERM to the first.

    To compile few programs, sizes are small, and the checkpoints under `folder` are made greedy.
    """
    for snapshot in folder.glob("*/models--*/snapshots/*"):
        (snapshot / "generation_config.json").write_text('{"do_sample": false}')
    command = [sys.executable, "-m", "tests.quick", "serve", *shlex.split(line)]
    command += ["--host", "127.0.0.1", "--port", "0", "--max-num-seqs", str(slots)]
    command += ["--max-num-batched-tokens", "64"]
    joined = {
        "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{free_port()}",
        "JAX_NUM_PROCESSES": str(hosts),
    }
    processes, logs = [], [folder / f"host{rank}.log" for rank in range(hosts)]
    try:
        for rank, log in enumerate(logs):
            variables = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": ROOT}
            if hosts > 1:
                variables |= joined | {"JAX_PROCESS_ID": str(rank)}
            with log.open("w") as said:
                processes.append(subprocess.Popen(command, env=variables, stdout=said, stderr=said))
        while not (ready := re.search(r"Serving (\S+) at (\S+/v1)", logs[0].read_text())):
            assert all(p.poll() is None for p in processes), [log.read_text() for log in logs]
            time.sleep(0.1)
        with openai.OpenAI(base_url=ready[2], api_key="none", max_retries=0) as client:
            yield Server(client, ready[1], logs[0])
        processes[0].terminate()
        assert [process.wait(120) for process in processes] == [0] * hosts, logs[0].read_text()
    finally:
        for process in processes:
            process.kill()
            process.wait()
