import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import requests

from tests.poc.service.conftest import node, serve  # noqa: F401
from vllm.poc import artifacts
from vllm.poc.cli import main

HEADER = {"block_hash": "block", "public_key": "key", "seq_len": 24, "k_dim": 12}


@dataclass
class Run:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return json.loads(self.out)

    def assert_error(self, *words):
        """One that names its cause, and gives no verdict."""
        assert (self.code, self.out) == (1, "")
        assert all(word in self.err for word in words), self.err


@pytest.fixture
def poc(capsys, tmp_path, monkeypatch):
    """Runs `vllm poc` in an empty folder; `on` is the server to use."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)

    def run(*args, on=None):
        if on is not None:
            key = on.headers.get("Authorization", "").removeprefix("Bearer ")
            args = (args[0], "--url", on.url, "--api-key", key, *args[1:])
        capsys.readouterr()
        code = main(list(map(str, args)))
        return Run(code, *capsys.readouterr())

    return run


def unit_vectors(count, seed=0, k_dim=12):
    vectors = np.random.default_rng(seed).normal(size=(count, k_dim))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def moved(vectors, distances, seed=1):
    steps = unit_vectors(len(vectors), seed) * np.reshape(distances, (-1, 1))
    return vectors + steps


def encoded(vectors, first=0):
    return [artifacts.encode(first + i, vector) for i, vector in enumerate(vectors)]


@pytest.fixture
def save(tmp_path):
    """Writes a file of artifacts. A header of None is left out."""

    def write(name, content, **header):
        found = encoded(content) if isinstance(content, np.ndarray) else content
        stated = {k: v for k, v in (HEADER | header).items() if v is not None}
        (tmp_path / name).write_text(json.dumps(stated | {"artifacts": found}))
        return tmp_path / name

    return write


class Faulty(ThreadingHTTPServer):
    """Stands before a server. `fault(path, body, reply)` edits or replaces replies."""

    def __init__(self, server):
        self.headers = server.headers
        self.fault = lambda path, body, reply: None
        self.paths = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                raw = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                body = json.loads(raw) if raw else None
                outer.paths.append(self.path)
                reply = server.post(self.path, body) if raw else server.get(self.path)
                status, content = reply.status_code, reply.content
                try:
                    fields = reply.json()
                except requests.JSONDecodeError:
                    pass
                else:
                    status = outer.fault(self.path, body, fields) or status
                    content = json.dumps(fields).encode()
                self.send_response(status)
                self.end_headers()
                self.wfile.write(content)

            do_GET = do_POST = relay

            def log_message(self, *args):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"


@pytest.fixture
def faulty():
    running = []

    def start(server, fault):
        running.append(proxy := Faulty(server))
        proxy.fault = fault
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        return proxy

    yield start
    for proxy in running:
        proxy.shutdown()
        proxy.server_close()


@pytest.fixture
def launched(node, faulty):  # noqa: F811
    """The pretend node, saying how it was started as a real server does."""

    def start(device="cpu", profile=False, **settings):
        def tell(path, body, reply):
            if path == "/v1/poc/launch":
                reply.update(device=device, profile=profile, settings=settings)
                return 200

        return faulty(node, tell)

    return start
