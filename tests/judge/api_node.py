"""The API node: it runs a round's window, and has the artifacts validated."""

import base64
import json
import math
import random
import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self
from urllib.parse import quote

import requests

from tests.judge import rules
from tests.judge.ledger import MODEL, PATIENCE_SECONDS, Harm, Host, Ledger

Body = dict[str, Any]

POW = "/api/v1/pow"
PATH = f"/v2/poc-batches/{quote(quote(MODEL, safe=''))}"
K_DIM = 12
_POLL_SECONDS = 0.02


@dataclass
class Round:
    scheme: str
    height: int
    seq_len: int
    max_tokens: int = 0
    is_open: bool = True
    artifacts: dict[str, dict[int, Body]] = field(default_factory=dict)
    """By key and nonce."""
    early_shares: dict[str, float] = field(default_factory=dict)

    def body(self, prover: Host) -> Body:
        params: Body = {"model": MODEL, "seq_len": self.seq_len}
        if self.scheme == "decode":
            params |= {"decode": True, "max_tokens": self.max_tokens}
        return {
            "block_hash": f"{self.height:064X}",
            "block_height": self.height,
            "public_key": prover.key,
            "node_id": 0,
            "node_count": 1,
            "params": params,
            "batch_size": 0 if self.scheme == "decode" else 32,
        }

    def is_sound(self, artifact: Body) -> bool:
        with suppress(LookupError, TypeError, ValueError, struct.error):
            if type(artifact["nonce"]) is not int or artifact["nonce"] >= 2**31:
                return False
            if self.scheme == "decode":
                points = artifact["k_points_steps"]
                return len(points) == self.max_tokens + 1 and {*points} <= {*range(16)}
            raw = base64.b64decode(artifact["vector_b64"], validate=True)
            return all(map(math.isfinite, struct.unpack(f"<{K_DIM}e", raw)))
        return False


class ApiNode:
    """One stands for the API nodes of all hosts, each under a path of its own."""

    def __init__(
        self,
        ledger: Ledger,
        hosts: Sequence[Host],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._ledger = ledger
        self._hosts = hosts
        self._clock = clock
        self._round: Round | None = None
        self._votes: dict[tuple[str, str], Body] = {}
        """By the validator's key and the prover's."""
        self._lock = threading.Lock()
        receive = self._receive

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                raw = self.rfile.read(int(self.headers["Content-Length"]))
                self.send_response(receive(self.path, json.loads(raw)))
                self.end_headers()

            def log_message(self, *args: Any) -> None:
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)

    def __enter__(self) -> Self:
        threading.Thread(
            target=self._server.serve_forever, args=[_POLL_SECONDS]
        ).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _receive(self, path: str, body: Body) -> int:
        base, _, kind = path.rpartition("/")
        host = next((h for h in self._hosts if base == f"/{h.key}{PATH}"), None)
        if host is None or kind not in ("generated", "validated"):
            return 404
        with self._lock:
            round_ = self._round
            if round_ is None or body["block_height"] != round_.height:
                return 503
            if kind == "validated":
                self._votes.setdefault((host.key, body["public_key"]), body)
            elif not round_.is_open:
                return 503
            elif not all(map(round_.is_sound, body["artifacts"])):
                self._ledger.charge(Harm.MISS, host, "a batch held a bad artifact")
                return 400
            else:
                for artifact in body["artifacts"]:
                    round_.artifacts[host.key].setdefault(artifact["nonce"], artifact)
        return 200

    def _call(self, host: Host, route: str, body: Body, harm: Harm) -> bool:
        url = f"http://127.0.0.1:{self._server.server_port}/{host.key}{PATH}"
        reply = requests.post(
            f"{host.url}{POW}/{route}",
            json=body and body | {"url": url},
            timeout=PATIENCE_SECONDS,
        )
        if reply.status_code != 200:
            cause = f"{route} got {reply.status_code} {reply.text}"
            self._ledger.charge(harm, host, cause)
        return reply.status_code == 200

    def _counts_at(self, moment: float, round_: Round, close: bool) -> dict[str, int]:
        while self._clock() < moment:
            time.sleep(_POLL_SECONDS)
        with self._lock:
            round_.is_open = not close
            return {key: len(held) for key, held in round_.artifacts.items()}

    def mine(
        self, round_: Round, seconds: float, meanwhile: Callable[[], None]
    ) -> None:
        """Open the window, and close it after `seconds` of the clock."""
        round_.artifacts = {host.key: {} for host in self._hosts}
        with self._lock:
            self._round, self._votes = round_, {}
        start = self._clock()
        for host in self._hosts:
            self._call(host, "init/generate", round_.body(host), Harm.MISS)
        meanwhile()
        early = self._counts_at(start + seconds / 3, round_, close=False)
        final = self._counts_at(start + seconds, round_, close=True)
        for host in self._hosts:
            self._call(host, "stop", {}, Harm.MISS)
        round_.early_shares = {
            k: early[k] / count for k, count in final.items() if count
        }
        self._judge_counts(round_, final)

    def _judge_counts(self, round_: Round, final: dict[str, int]) -> None:
        # The rest of the network outweighs the hosts under test, as it really does.
        others = rules.OTHERS_EARLY_SHARE[round_.scheme], 1 + sum(final.values())
        ours = [(share, final[key]) for key, share in round_.early_shares.items()]
        least = rules.least_early_share([others, *ours])
        for host in self._hosts:
            if not final[host.key]:
                self._ledger.charge(Harm.MISS, host, "no nonce came inside the window")
            elif (share := round_.early_shares[host.key]) < least:
                cause = f"{round_.scheme}: an early share of {share:.2f}"
                if self._ledger.against(host, Harm.SLOW_START):
                    self._ledger.charge(Harm.CONVICTION, host, f"again {cause}")
                self._ledger.charge(Harm.SLOW_START, host, cause)

    def _ask(self, round_: Round, validator: Host, prover: Host) -> int:
        """The size of the sample that the validator took on, or 0."""
        held = round_.artifacts[prover.key]
        draw = random.Random(f"{round_.height} {validator.key} {prover.key}")
        nonces = draw.sample(sorted(held), min(len(held), rules.SAMPLE_SIZE))
        body = round_.body(prover) | {
            "nonces": nonces,
            "validation": {"artifacts": [held[nonce] for nonce in nonces]},
            "stat_test": {
                "dist_threshold": rules.THRESHOLDS[round_.scheme],
                "p_mismatch": rules.P_MISMATCH,
                "fraud_threshold": rules.FRAUD_THRESHOLD,
            },
        }
        is_taken = nonces and self._call(validator, "generate", body, Harm.LOST_VOTE)
        return len(nonces) if is_taken else 0

    def validate(
        self,
        round_: Round,
        validators: Sequence[Host],
        meanwhile: Callable[[], None],
        patience: float = PATIENCE_SECONDS,
    ) -> None:
        """Have each validator vote on every other host. None is asked twice."""
        sizes = {
            (validator, prover): size
            for validator in validators
            for prover in self._hosts
            if prover != validator and (size := self._ask(round_, validator, prover))
        }
        meanwhile()
        deadline = time.monotonic() + patience
        while len(self._votes) < len(sizes) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        for (validator, prover), size in sizes.items():
            self._count(round_.scheme, validator, prover, size)

    def _count(self, scheme: str, validator: Host, prover: Host, size: int) -> None:
        charge = self._ledger.charge
        if (vote := self._votes.get((validator.key, prover.key))) is None:
            charge(Harm.LOST_VOTE, validator, "its vote never came")
        elif vote["n_total"] <= 0:
            charge(Harm.CONVICTION, prover, f"{validator.key} scored no nonce")
        elif vote.get("n_excluded") or vote["n_total"] != size:
            charge(Harm.LOST_VOTE, validator, "it left nonces out")
        elif vote["fraud_detected"] != rules.is_fraud(vote["n_mismatch"], size):
            charge(Harm.LOST_VOTE, validator, "its verdict is not that of its counts")
        elif vote["fraud_detected"]:
            cause = f"{scheme}: {validator.key} found {vote['n_mismatch']} of {size}"
            charge(Harm.CONVICTION, prover, cause)
        else:
            self._ledger.note("voted honest")
