"""The Hub, played by a server on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from jspec import SetupError, dry_run
from jspec.convert import open_repository
from tests import tiny

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        files, path = self.server.files, self.path.partition("?")[0]
        if "/absent" in path:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in path:
            tree = [
                {"type": "file", "path": n, "size": len(d), "oid": digest(d)}
                for n, d in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if path.startswith("/api/"):
            info = {"id": "our/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
            return self.reply(200, json.dumps(info).encode())
        if "/gated" in path:
            return self.reply(403, headers={"X-Error-Code": "GatedRepo"})
        name = path.rpartition("/")[2]
        headers = {"X-Repo-Commit": COMMIT, "ETag": digest(files[name])}
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[name][int(span[1]) : int(span[2]) + 1], headers)
        if self.command == "GET":
            self.server.downloaded.append(name)
        return self.reply(200, files[name], headers)

    do_HEAD = do_GET

    def reply(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(target, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {path.name: path.read_bytes() for path in target.iterdir()}
    server.downloaded = []
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", url)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    stop(server)


def stop(server):
    server.shutdown()
    server.server_close()


def test_a_name_is_downloaded_once_and_then_works_offline(hub, make_llm, oracle, tmp_path):
    for _ in range(2):
        llm = make_llm(model="our/model", download_dir=tmp_path)
        assert tiny.run_one(llm, [5], tiny.params()).token_ids == oracle.greedy([5], 20)
        assert hub.downloaded.count("model.safetensors") == 1
        stop(hub)


def test_a_mistake_costs_no_download_of_weights(hub, make_llm, tmp_path):
    config = json.loads(hub.files["config.json"]) | {"intermediate_size": 64}
    hub.files["config.json"] = json.dumps(config).encode()
    with pytest.raises(SetupError, match=r"is \[32, 48\], not \[32, 64\]"):
        make_llm(model="our/model", download_dir=tmp_path)
    assert "config.json" in hub.downloaded
    assert "model.safetensors" not in hub.downloaded


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("our/gated", "is gated.*HF_TOKEN"),
        ("our/absent", "Check the spelling"),
        ("a/b/c", "no folder"),
    ],
)
def test_a_repository_that_cannot_be_had(hub, make_llm, tmp_path, name, message):
    with pytest.raises(SetupError, match=message):
        make_llm(model=name, download_dir=tmp_path)


@pytest.mark.parametrize(
    "file", ["trainer_state.json", "generation_config.json", "chat_template.jinja"]
)
def test_offline_only_the_files_that_are_read_must_be_cached(hub, tmp_path, monkeypatch, file):
    hub.files["trainer_state.json"] = b"{}"
    repository = open_repository("our/model", None, str(tmp_path))
    repository.fetch(["model.safetensors"])
    (repository.folder / file).unlink()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    if file == "trainer_state.json":
        assert dry_run("our/model", download_dir=tmp_path).total > 0
    else:
        with pytest.raises(SetupError, match=f"its {file} is not in the cache"):
            dry_run("our/model", download_dir=tmp_path)


def test_an_unreachable_hub(hub, make_llm, tmp_path):
    stop(hub)
    with pytest.raises(SetupError, match=r"Cannot reach the Hub.*local folder"):
        make_llm(model="our/model", download_dir=tmp_path)
