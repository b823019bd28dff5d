"""A stand-in for the Hub on the loopback address, with the one repository `me/tiny`."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants

from lmprep.storage import hub

TOKEN = "hf_dummy"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if len(body) < int(self.headers["Content-Length"]):
            return  # the client has died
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
                elif line["key"] == "deletedFile":
                    del server.files[line["value"]["path"]]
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
        server = self.server
        if not self.path.startswith("/api/"):
            self.wfile.write(self.do_HEAD() or b"")
        elif not server.created or self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(404, {}, code="RepoNotFound")
        elif self.path.startswith("/api/models/me/tiny/tree/main"):
            sizes = {path: len(content) for path, content in server.files.items()}
            self.answer(
                200, [{"type": "file", "path": p, "size": n, "oid": ""} for p, n in sizes.items()]
            )
        else:
            self.answer(200, {"id": "me/tiny", "private": server.private})

    def answer(self, status, value, code=None):
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.created, server.failures, server.files = [], [], {}
        server.private = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        files_url = server.url + "/{repo_id}/resolve/{revision}/{filename}"  # fixed at import
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", files_url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "RETRY_SECONDS", (0, 0, 0))
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        try:
            yield server
        finally:
            server.shutdown()
