"""`jspec serve`, as a process."""

import contextlib
import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
import uvicorn

from jspec.__main__ import main

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--port {port}", "Choose another --host or --port"),
        ("--shutdown-timeout -1", "--shutdown-timeout is negative"),
        ("--model other", "MODEL and --model differ"),
        ("--enable-auto-tool-choice", "needs --tool-call-parser"),
        ("--tool-call-parser herms", "hermes"),
        ("--chat-template nowhere.jinja", "Cannot read the chat template nowhere.jinja"),
    ],
)
def test_refusals_come_before_loading(flags, message, capsys, monkeypatch):
    monkeypatch.setattr("jspec.cli.serve.LLM", None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "m", *flags.format(port=taken.getsockname()[1]).split()]) == 2
    assert message in capsys.readouterr().err


def test_sigterm_drains_for_a_limited_time_and_a_second_one_ends_the_process(plain, monkeypatch):
    handlers, servers = {}, []

    def terminated(server, _):
        server.handle_exit(signal.SIGTERM, None)
        servers.append(server)

    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    monkeypatch.setattr(uvicorn.Server, "run", terminated)
    monkeypatch.setattr("jspec.cli.serve.LLM", lambda **_: contextlib.nullcontext(plain))
    assert main(["serve", "m", "--port", "0"]) == 0
    [server] = servers
    assert server.should_exit and server.config.timeout_graceful_shutdown == 30
    assert handlers[signal.SIGTERM] == signal.SIG_DFL


@pytest.mark.slow
@pytest.mark.as_shipped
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
