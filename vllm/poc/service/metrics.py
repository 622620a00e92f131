"""PoC's Prometheus metrics."""

from enum import StrEnum
from itertools import product

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram

from vllm.poc.service.workloads import Scheme

# These histogram buckets include the network's thresholds. Unrelated vectors are about
# 1.4 apart.
DISTANCES = (0.005, 0.02, 0.05, 0.1, 0.2, 0.3, 0.41, 0.44, 0.6, 0.75, 1, 1.25, 1.5, 2)
MARGINS = (0, 0.002, 0.005, 0.01, 0.017, 0.025, 0.035, 0.05, 0.1, 0.2, 0.4, 2)


class DropReason(StrEnum):
    NO_URL = "no_url"
    REJECTED = "rejected"
    OVERFLOW = "overflow"
    RETRIES_EXHAUSTED = "retries_exhausted"
    STOPPED = "stopped"


class Metrics:
    def __init__(self, registry: CollectorRegistry = REGISTRY) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"vllm:poc_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            return Gauge(f"vllm:poc_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                f"vllm:poc_{name}", text, registry=registry, buckets=buckets
            )

        self.registry = registry
        self.nonces = counter("nonces", "Nonces computed, for rounds and jobs.")
        self.non_finite = counter(
            "non_finite_vectors", "Vectors withheld as not finite."
        )
        self.rate = gauge("nonces_per_second", "Nonces per second, lately.")
        self.round_active = gauge("round_active", "1 while a round runs.")
        self.rounds = counter("rounds", "Rounds that have ended.")
        # In the order of `windows.Earnings`.
        self.last_round = [
            gauge(f"round_{name}", f"The last round's {text}.", "scheme")
            for name, text in [
                ("seconds", "window, up to its close or its stop"),
                ("delivered", "paid nonces: the artifacts that its receiver accepted"),
                ("early_share", "share of those from its window's first third"),
                ("lost", "work in its window that was never paid, in nonces"),
            ]
        ]
        self.queued_nonces = gauge("queued_nonces", "Nonces in unfinished jobs.")
        self.scheduler = {
            name: counter(name, text)
            for name, text in [
                ("steps", "Engine steps that ran nonces."),
                ("steps_overlapped", "PoC steps launched before the last step ended."),
                ("round_tokens", "Positions computed for rounds."),
                ("yields", "Times PoC had work and handed the engine to chat."),
                ("preemptions", "Nonces that gave up their slot and KV blocks."),
            ]
        }
        by_graph = counter("graph_steps", "PoC steps, by the CUDA graph used.", "graph")
        for mode in ("FULL", "PIECEWISE", "NONE"):
            self.scheduler[f"graph_{mode}"] = by_graph.labels(mode.lower())
        self.path = gauge("path", "1 for a scheme's current path.", "scheme", "path")
        self.self_checks = counter(
            "self_checks", "Self-checks, by outcome.", "scheme", "subject", "outcome"
        )
        self.self_check_gaps = {
            Scheme.PREFILL: histogram(
                "self_check_distance", "A mined vector from the plain one.", DISTANCES
            ),
            Scheme.DECODE: histogram(
                "self_check_margin", "A mined trajectory's largest margin.", MARGINS
            ),
        }
        self.attempts = counter("callback_attempts", "POSTs, by outcome.", "outcome")
        self.callbacks_dropped = counter(
            "callbacks_dropped", "Job callbacks given up on.", "reason"
        )
        self.delivered = counter(
            "artifacts_delivered", "Artifacts a receiver accepted."
        )
        self.dropped = counter("artifacts_dropped", "Artifacts given up on.", "reason")
        self.mining = gauge("mining", "1 while a round of this scheme runs.", "scheme")
        faults = counter("round_faults", "Rounds refused, or failed midway.", "fault")
        self.rounds_refused = faults.labels("refused")
        self.rounds_failed = faults.labels("failed")
        self.build = gauge(
            "build_info", "Always 1.", "version", "commit", "model", "cards"
        )
        # Creating each label now lets alerts see zeros rather than missing series.
        for labels in product(Scheme, ("paths", "round"), ("passed", "failed")):
            self.self_checks.labels(*labels)
        for reason in DropReason:
            self.dropped.labels(reason)
            self.callbacks_dropped.labels(reason)
