"""Calls a server as the network's node manager would."""

from contextlib import contextmanager

import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.receiver import wait_until

POW = "/api/v1/pow"
CHALLENGE = {"block_hash": "block", "public_key": "key", "seq_len": 24}
_PARAMS = ("model", "seq_len", "k_dim", "decode", "scheme", "max_tokens")


class Client:
    def __init__(self, url, model, api_key=None):
        self.url = url
        self.model = model
        self.headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    def get(self, path):
        return requests.get(self.url + path, headers=self.headers, timeout=300)

    def post(self, path, body=None, **options):
        options = {"headers": self.headers, "timeout": 300} | options
        return requests.post(self.url + path, json=body, **options)

    def ok(self, path, body=None):
        reply = self.post(path, body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def body(self, **fields):
        body = {"block_height": 7, "node_id": 0, "node_count": 1} | CHALLENGE | fields
        params = {key: body.pop(key) for key in _PARAMS if key in body}
        return {"params": {"model": self.model} | params} | body

    def generate(self, nonces, **fields):
        body = self.body(nonces=list(nonces), wait=True, **fields)
        return self.ok(f"{POW}/generate", body)["artifacts"]

    def validate(self, artifacts, wait=True, **fields):
        nonces = [artifact["nonce"] for artifact in artifacts]
        validation = {"artifacts": artifacts}
        body = self.body(nonces=nonces, wait=wait, validation=validation, **fields)
        return self.ok(f"{POW}/generate", body)

    def enqueue(self, nonces, **fields):
        body = self.body(nonces=list(nonces), **fields)
        return self.ok(f"{POW}/generate", body)["request_id"]

    def poll(self, request_id):
        return self.get(f"{POW}/generate/{request_id}").json()

    def result(self, request_id):
        wait_until(
            lambda: self.poll(request_id)["status"] not in ("queued", "running"), 300
        )
        return self.poll(request_id)

    def is_healthy(self):
        try:
            return self.get("/health").ok
        except requests.ConnectionError:  # vLLM exits soon after its engine has failed.
            return False

    def status(self):
        return self.get(f"{POW}/status").json()

    def num_mined(self):
        return self.status()["stats"]["total_processed"]

    def stop(self):
        return self.ok(f"{POW}/stop")

    @contextmanager
    def mining(self, **fields):
        reply = self.ok(f"{POW}/init/generate", self.body(**fields))
        try:
            yield reply
        finally:
            self.stop()

    def completion(self, prompt, max_tokens, **fields):
        return {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "return_token_ids": True,
        } | fields

    def greedy(self, prompt, max_tokens):
        reply = self.ok("/v1/completions", self.completion(prompt, max_tokens))
        return reply["choices"][0]["token_ids"]

    def path(self, scheme):
        """The one whose gauge is 1, or None if the scheme is refused."""
        gauges = self._samples("vllm:poc_path", scheme=scheme)
        [path] = [s.labels["path"] for s in gauges if s.value] or [None]
        return path

    def _samples(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").text)
        samples = [s for family in families for s in family.samples if s.name == name]
        assert samples, f"no metric is named {name}"
        return [s for s in samples if labels.items() <= s.labels.items()]

    def metric(self, name, **labels):
        return sum(s.value for s in self._samples(name, **labels))
