"""`jspec serve`, as a process."""

import re
import shlex
import socket
import subprocess
import sys

import openai
import pytest

from jspec.__main__ import main
from jspec.config import EngineConfig
from jspec.flags import engine_keywords
from jspec.protocol.dialect import Dialect
from jspec.server.command import _parser

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "line",
    [
        """--model m --seed 42 -tp 1 --download-dir d --gpu_memory_utilization 0.8
        --speculative_config '{"model": "d", "num_speculative_tokens": 5}'""",
        """--model m --served-model-name r1 --tensor-parallel-size 16 --max-model-len 65536
        --max-num-batched-tokens 8192 --reasoning-parser deepseek_r1 --enable-chunked-prefill
        --speculative-config '{"method":"deepseek_mtp","num_speculative_tokens":1}'
        --enable-prefix-caching --trust-remote-code --disable-log-requests --quantization fp8
        --max-seq-len-to-capture 8192 --compilation-config '{"full_cuda_graph": true}'
        --swap-space 0 --enforce-eager --host 127.0.0.1 --port 1""",
        """--model m --pipeline-parallel-size 5 --kv-cache-dtype fp8 --dtype float16 --swap-space 40
        --tool-call-parser qwen3_xml --enable-auto-tool-choice --reasoning-parser qwen3""",
        """--model m --enable-expert-parallel --kv-cache-dtype fp8_e4m3 --spec-model d
        --spec-method dspark --spec-tokens 7 --reasoning-parser glm45 --tool-call-parser glm47
        --max-model-len auto --max-num-seqs 20 --safetensors-load-strategy=prefetch
        --default-chat-template-kwargs '{"thinking": true, "reasoning_effort": "high"}'""",
    ],
)
def test_the_flags_of_real_deployments_are_taken(line):
    flags = _parser().read(shlex.split(line))
    assert EngineConfig.from_keywords(engine_keywords(flags)).model == "m"
    assert Dialect.from_flags(flags).reasoning_parser == flags.get("reasoning_parser")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port {port}", "Choose another --host or --port"),
        ("--model other", "MODEL and --model differ"),
        ("--enable-auto-tool-choice", "needs --tool-call-parser"),
        ("--tool-call-parser herms", "hermes"),
        ("--chat-template nowhere.jinja", "Cannot read --chat-template"),
    ],
)
def test_refusals_come_before_loading(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("jspec.server.command.LLM", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "m", *flags.format(port=taken.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_official_client_with_real_weights_and_a_drain():
    flags = "--port 0 --api-key k --max-num-seqs 1 --max-model-len 256 --spec-method ngram"
    command = [sys.executable, "-m", "jspec", "serve", SMALL, *flags.split()]
    command += ["-sc", '{"adaptive": false}']
    with subprocess.Popen(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(
                found[0] for line in server.stderr if (found := re.search(r"http://127.*/v1", line))
            )
            client = openai.OpenAI(base_url=url, api_key="k", max_retries=0)
            messages = [{"role": "user", "content": "What is the capital of France?"}]
            request = {"model": SMALL, "messages": messages, "temperature": 0, "max_tokens": 40}
            text = client.chat.completions.create(**request).choices[0].message.content
            assert "Paris" in text
            stream = client.chat.completions.create(**request, stream=True)
            server.terminate()
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
            assert server.wait(60) == 0
        finally:
            server.kill()
