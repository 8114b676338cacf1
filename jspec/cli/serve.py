"""Serve a model with OpenAI's API."""

import ipaddress
import os
import signal
import socket
import sys
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from jspec.api.config import EngineConfig
from jspec.cli.dialect import add_dialect_flags
from jspec.cli.flags import Parser, engine_keywords, fresh_seed, run_command
from jspec.llm import LLM, engine_of
from jspec.protocol.dialect import Dialect
from jspec.utils.console import notice
from jspec.utils.errors import SetupError
from jspec.utils.extras import require

_MAX_QUEUED = 1024
_SHUTDOWN_SECONDS = 30
_MEANINGLESS = "disable_log_requests", "enable_log_requests"


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _serve(_parser().read(argv)))


def _parser() -> Parser:
    parser = Parser("jspec serve", __doc__)
    parser.add_argument("target", nargs="?", default=None, metavar="MODEL", help="as --model")
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in (default: loopback)")
    add("--port", type=int, default=8000, help="0 takes any that is free (default: 8000)")
    add("--api-key", nargs="+", metavar="KEY", help="require one of these (or JSPEC_API_KEY)")
    help = "names besides localhost that a server on loopback answers to without a key; * is any"
    add("--allowed-hosts", nargs="+", metavar="NAME", help=help)
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model")
    help = f"refuse requests when this many wait for a slot (default: {_MAX_QUEUED})"
    add("--max-queued-requests", type=int, default=_MAX_QUEUED, metavar="N", help=help)
    help = f"after SIGTERM, cancel what is open after this long (default: {_SHUTDOWN_SECONDS})"
    add("--shutdown-timeout", type=int, default=_SHUTDOWN_SECONDS, metavar="SECONDS", help=help)
    help = "let clients put the engine to sleep, and replace its weights"
    add("--enable-control-routes", action="store_true", help=help)
    add("--warm-up", action="store_true", help="compile for every batch size before listening")
    add("--disable-uvicorn-access-log", action="store_true", help="log no line for each request")
    for name in _MEANINGLESS:
        parser.add_hidden_switch(name)
    add_dialect_flags(parser)
    parser.add_engine_flags()
    return parser


def _serve(flags: dict[str, Any]) -> int:
    require("serve", "fastapi", "uvicorn", purpose="The server")
    if flags["target"] and flags.setdefault("model", flags["target"]) != flags["target"]:
        raise SetupError("MODEL and --model differ. Give one.")
    for name in "max_queued_requests", "shutdown_timeout":
        if flags.get(name, 0) < 0:
            raise SetupError(f"--{name.replace('_', '-')} is negative. Give at least 0.")
    for name in flags.keys() & _MEANINGLESS:
        notice(f"{name} has no meaning in jspec, and is ignored.")
    keys = flags.get("api_key") or [*filter(None, [os.environ.get("JSPEC_API_KEY")])]
    if not all(keys):
        raise SetupError("--api-key is empty. Give a key, or leave the flag out.")
    dialect, keywords = Dialect.from_flags(flags), engine_keywords(flags)
    config, address = EngineConfig.from_keywords(keywords), (flags["host"], flags["port"])
    if config.node_rank == 0 and config.distributed_executor_backend != "external_launcher":
        _listen(*address).close()  # Fail before loading. It opens for good once it can answer.

    keywords.setdefault("seed", fresh_seed())
    with LLM(**keywords) as llm:
        if flags.get("warm_up"):
            llm.warm_up()
        else:  # The first request is then likely to find its programs.
            llm.generate([0, 0], replace(llm.get_default_sampling_params(), max_tokens=2))
        with _listen(*address) as listener:
            names = flags.get("served_model_name", [keywords["model"]])
            return _run(llm, listener, names, dialect, keys, flags)


def _run(
    llm: LLM,
    listener: socket.socket,
    names: list[str],
    dialect: Dialect,
    keys: list[str],
    flags: dict[str, Any],
) -> int:
    import uvicorn

    from jspec.server.app import Service

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if sig == signal.SIGTERM:  # A second one acts at once.
                signal.signal(sig, signal.SIG_DFL)
            super().handle_exit(sig, frame)

    host, port = listener.getsockname()[:2]
    others = [flags["host"]] if ipaddress.ip_address(host).is_loopback else ["*"]
    hosts, queued = flags.get("allowed_hosts", others), flags["max_queued_requests"]
    controlled = "enable_control_routes" in flags
    service = Service(engine_of(llm), names, dialect, keys, queued, hosts, controlled=controlled)
    try:
        quiet, patience = "disable_uvicorn_access_log" in flags, flags["shutdown_timeout"]
        server = Server(
            uvicorn.Config(service.app(), access_log=not quiet, timeout_graceful_shutdown=patience)
        )
        # uvicorn drains on SIGTERM and then raises it again, but the engine has yet to close.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        host = f"[{host}]" if ":" in host else host
        print(f"Serving {names[0]} at http://{host}:{port}/v1", file=sys.stderr, flush=True)
        server.run([listener])
    finally:
        service.driver.stop()
    return 1 if service.driver.failure else 0


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise SetupError(
            f"Cannot listen on {host}, port {port} ({error}). Choose another --host or --port."
        ) from error
