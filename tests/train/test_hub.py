"""The real `huggingface_hub` client, against a stand-in for the Hub on the loopback address."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest

from lmprep.errors import LmprepError
from lmprep.storage import hub
from lmprep.train.export.exporting import ExportManifest, export_model
from tests.train.helpers import train, write_recipe

TOKEN = "hf_dummy"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(403, {})
        elif self.path == "/api/repos/create":
            server.created.append(json.loads(body))
            self.answer(200, {"url": f"{server.url}/me/tiny"})
        elif self.path == "/api/models/me/tiny/preupload/main":
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            self.answer(200, {"files": [file | plain for file in json.loads(body)["files"]]})
        elif self.path == "/api/validate-yaml":
            self.answer(200, {})
        elif self.path != "/api/models/me/tiny/commit/main":
            self.answer(404, {})
        elif server.failures:
            if status := server.failures.pop(0):  # else the connection just drops
                self.answer(status, {})
        else:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "file":
                    server.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            oid = "0" * 40
            self.answer(200, {"commitUrl": f"{server.url}/me/tiny/commit/{oid}", "commitOid": oid})

    def do_HEAD(self):
        content = self.server.files.get(self.path.removeprefix("/me/tiny/resolve/main/"))
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha1(content or b"").hexdigest())
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def answer(self, status, value):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.created, server.failures, server.files = [], [], {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        files_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"  # fixed at import
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files_url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0, 0))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    return train(write_recipe(folder, train={"steps": 1}), folder / "run").folder


def exported(folder):
    return {f.path: (folder / f.path).read_bytes() for f in ExportManifest.read(folder).files}


def test_a_push_sends_the_export_and_nothing_else_to_a_private_repository(
    run, server, tmp_path, command
):
    (tmp_path / "notes.txt").write_text("mine")
    flags = ["--format", "hf", "-o", tmp_path, "--json"]
    command("export", run, *flags)
    assert not server.created
    done = command("export", run, *flags, "--push", "me/tiny")
    assert json.loads(done.stdout)["url"] == f"{server.url}/me/tiny"
    assert server.files == exported(tmp_path)
    assert server.created[0].get("private") or server.created[0]["visibility"] == "private"


def test_a_card_is_replaced_on_the_hub_unless_somebody_edited_it(run, server, tmp_path):
    export_model(run, tmp_path / "a", format="safetensors", push="me/tiny")
    export_model(run, tmp_path / "b", format="hf", push="me/tiny")
    assert server.files["README.md"] == (tmp_path / "b/README.md").read_bytes()
    edited = server.files["README.md"] = server.files["README.md"].replace(b"A model", b"My model")
    export_model(run, tmp_path / "b", format="hf", push="me/tiny")
    assert server.files["README.md"] == edited


def test_passing_failures_are_tried_again(run, server, tmp_path):
    server.failures = [503, None, 429]
    export_model(run, tmp_path, format="safetensors", push="me/tiny")
    assert not server.failures
    assert server.files == exported(tmp_path)


def test_a_hub_that_stays_down_leaves_the_export_whole(run, server, tmp_path):
    server.failures = [500] * 100
    with pytest.raises(LmprepError, match=r"HTTP 500.*is complete"):
        export_model(run, tmp_path, format="safetensors", push="me/tiny")
    assert len(server.created) == 4
    assert "model.safetensors" in exported(tmp_path)


def test_a_refused_token_is_not_tried_again_or_shown(run, server, tmp_path, monkeypatch, command):
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    flags = ["--format", "safetensors", "-o", tmp_path, "--push", "me/tiny"]
    message = command("export", run, *flags, fails=True).stderr
    assert "write access" in message
    assert "trying again" not in message
    assert "hf_wrong" not in message
