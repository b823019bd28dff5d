"""Loopback servers for the tests of URLs: plain HTTP, a stand-in for the Hub, and moto's S3."""

import hashlib
import json
import logging
import re
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c0" * 20


class Traffic:
    """What a server has sent, and when it is to fail."""

    def __init__(self):
        self.url, self.ranges = "", True
        self.sent, self.requests, self.failed = 0, 0, 0
        self.outage = range(0)  # the numbers of the file requests that fail
        self.failure = 503  # or "cut": the connection ends halfway through the body
        self.before = {}  # what to call before the file request of each number
        self.omitted = ()  # headers that are not sent
        self.largest_range = 1 << 40
        self.content_type = "application/octet-stream"
        self.redirects = None  # or a count: files are then behind signed links on another host
        self.signature = "a%2Fb%7E%3A"
        self.s3_error = lambda environ: None  # gives the code with which S3 refuses a request

    def fails(self):
        self.requests += 1
        self.before.get(self.requests, lambda: None)()
        self.failed += self.requests in self.outage
        return self.requests in self.outage


class Handler(SimpleHTTPRequestHandler):
    """Serves a folder, at / and also as the Hub's data set `org/set`."""

    def log_message(self, *args):
        pass

    def route(self):
        path = unquote(urlsplit(self.path).path)
        if path.startswith("/api/datasets/"):
            return self.hub_api(path.removeprefix("/api/datasets/"))
        path = path.removeprefix(f"/datasets/org/set/resolve/{COMMIT}")  # and never at `main`
        file, traffic = Path(self.directory, path.lstrip("/")), self.server.traffic
        if not file.is_file():
            return super().do_GET()
        if traffic.redirects is None:
            return self.send_file(file)
        if query := urlsplit(self.path).query:
            is_signed = query == f"sig={traffic.signature}" and not self.headers["Authorization"]
            return self.send_file(file) if is_signed else self.reply(403, b"")
        traffic.redirects += 1
        host = traffic.url.replace("127.0.0.1", "localhost")
        return self.reply(302, b"", Location=f"{host}{path}?sig={traffic.signature}")

    do_GET = do_HEAD = do_POST = route

    def reply(self, status, body, length=None, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": length or len(body), **headers}.items():
            if name not in self.server.traffic.omitted:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_file(self, file):
        traffic, status = self.server.traffic, 200
        fails = self.command == "GET" and traffic.fails()
        content = file.read_bytes()
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        headers["Content_Type"] = traffic.content_type
        if traffic.ranges and (
            wanted := re.match(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")
        ):
            start, size = int(wanted[1]), len(content)
            status, content = 206, content[start : int(wanted[2] or size) + 1]
            content = content[: traffic.largest_range]
            headers["Content_Range"] = f"bytes {start}-{start + len(content) - 1}/{size}"
        if fails:
            if traffic.failure == "cut":
                return self.reply(status, content[: len(content) // 2], len(content), **headers)
            return self.reply(traffic.failure, b"")
        traffic.sent += len(content) * (self.command == "GET")
        return self.reply(status, content, **headers)

    def hub_api(self, path):
        root = Path(self.directory)

        def entry(each):
            content = each.read_bytes() if each.is_file() else b""
            kind, oid = "file" if each.is_file() else "directory", hashlib.sha1(content).hexdigest()
            return {
                "type": kind,
                "path": str(each.relative_to(root)),
                "size": len(content),
                "oid": oid,
            }

        if not path.startswith("org/set"):
            return self.reply(404, b"{}", X_Error_Code="RepoNotFound")
        answer = {"id": "org/set", "sha": COMMIT}
        if f"/tree/{COMMIT}" in path:
            folder = root / path.partition(COMMIT)[2].strip("/")
            if not folder.is_dir():
                return self.reply(404, b"{}", X_Error_Code="EntryNotFound")
            deep = "recursive=true" in self.path.lower()
            answer = [entry(each) for each in sorted(folder.glob("**/*" if deep else "*"))]
        elif "/paths-info/" in path:
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            paths = (json.loads(body) if body.startswith("{") else parse_qs(body))["paths"]
            answer = [entry(root / each) for each in paths if (root / each).exists()]
        return self.reply(200, json.dumps(answer).encode(), Content_Type="application/json")


@contextmanager
def _serving(server, traffic):
    traffic.url = f"http://127.0.0.1:{server.server_address[1]}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield traffic
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def http_server(folder):
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
    server.traffic, server.handle_error = Traffic(), lambda *args: None  # clients hang up early
    return _serving(server, server.traffic)


def s3_server():
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, traffic = create_backend_app("s3"), Traffic()

    def application(environ, start_response):
        if code := traffic.s3_error(environ):
            start_response("400 Bad" if code == "ExpiredToken" else "403 Forbidden", [])
            return [f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()]
        is_download = environ["REQUEST_METHOD"] == "GET" and "HTTP_RANGE" in environ
        if is_download and traffic.fails():
            start_response(f"{traffic.failure} Failed", [("Content-Length", "0")])
            return [b""]
        body = b"".join(moto(environ, start_response))
        traffic.sent += len(body) * is_download
        return [body]

    return _serving(make_server("127.0.0.1", 0, application, threaded=True), traffic)
