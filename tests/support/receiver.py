"""A callback receiver on loopback that can fail, stall and restart."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def wait_until(condition, timeout=60):
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(pause)
        pause = min(0.2, 1.3 * pause)
    return result


@dataclass
class Post:
    path: str
    headers: dict
    body: dict
    status: int


class Receiver:
    def __init__(self, host="127.0.0.1"):
        self.host = host
        self.posts = []
        self.status = 200
        self.reply_headers = {}
        self.answering = threading.Event()
        self.answering.set()
        self.port = 0

    @property
    def url(self):
        return f"http://{self.host}:{self.port}"

    def accepted(self, name):
        return [p.body for p in self.posts if p.status == 200 and p.path.endswith(name)]

    def artifacts(self):
        """What a network receiver would hold: it skips duplicate nonces."""
        batches = (body["artifacts"] for body in self.accepted("/generated"))
        by_nonce = {
            artifact["nonce"]: artifact for batch in batches for artifact in batch
        }
        return [by_nonce[nonce] for nonce in sorted(by_nonce)]

    def start(self):
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status = receiver.status
                receiver.posts.append(Post(self.path, dict(self.headers), body, status))
                receiver.answering.wait(60)
                self.send_response(status)
                for name, value in receiver.reply_headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *args):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *args):
                pass  # The sender may have given up on a stalled reply.

        self._server = Server((self.host, self.port), Handler)
        self.port = self._server.server_port
        threading.Thread(
            target=self._server.serve_forever, args=[0.01], daemon=True
        ).start()
        return self

    def stop(self):
        self.answering.set()
        self._server.shutdown()
        self._server.server_close()

    __enter__ = start

    def __exit__(self, *args):
        self.stop()
