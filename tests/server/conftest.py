import contextlib
import socket
import threading

import openai
import pytest
import uvicorn

from jspec.protocol.dialect import Dialect
from jspec.server.app import Service
from tests import tiny


@pytest.fixture(scope="session")
def serve():
    """`with serve(llm) as client`: a real server on loopback, in a thread of this process."""

    @contextlib.contextmanager
    def start(llm, max_queued=1024, keys=("key",), hosts=(), controlled=False, **dialect):
        options = ["tiny", "alias"], Dialect(**dialect), keys, max_queued, hosts
        service = Service(tiny.engine(llm), *options, controlled=controlled)
        server = uvicorn.Server(uvicorn.Config(service.app(), log_level="warning"))
        with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
            thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
            thread.start()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            try:
                with openai.OpenAI(
                    base_url=url, api_key="key", max_retries=0, timeout=300
                ) as client:
                    yield client
            finally:
                server.should_exit = True
                thread.join(60)
                service.driver.stop()

    return start
