"""Healthy sampled requests that share the batch with whatever a test sends."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor


class Company:
    """Keeps two seeded requests decoding, and checks each against one run alone."""

    def __init__(self, server, num_tokens):
        self.server = server
        self.body = server.completion(
            [5, 17, 99], num_tokens, temperature=0.8, seed=7, stream=True
        )
        self._decoding = [threading.Event(), threading.Event()]
        self._leaving = threading.Event()

    def _decode(self, decoding):
        tokens = []
        with self.server.post("/v1/completions", self.body, stream=True) as reply:
            for line in reply.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    decoding.set()
                    tokens += json.loads(line[6:])["choices"][0]["token_ids"]
        decoding.clear()
        return tokens

    def _keep_decoding(self, decoding):
        answers = [self._decode(decoding)]
        while not self._leaving.is_set():
            answers.append(self._decode(decoding))
        return answers

    def post(self, route, body):
        assert self._decoding[0].wait(120), "the healthy requests have stopped"
        return self.server.post(route, body, timeout=120)

    def __enter__(self):
        self._alone = self._decode(threading.Event())
        assert len(self._alone) == self.body["max_tokens"]
        self._pool = ThreadPoolExecutor(2)
        self._lanes = self._pool.map(self._keep_decoding, self._decoding)
        return self

    def __exit__(self, *args):
        self._leaving.set()
        self._pool.shutdown()
        for answers in self._lanes:
            assert answers == [self._alone] * len(answers)
