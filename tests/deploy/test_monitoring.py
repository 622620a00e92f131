"""The rules and the dashboard, under the real Prometheus."""

import json
import math
import re
import subprocess
from contextlib import suppress

import pytest
import requests
import yaml

from tests.deploy.conftest import DEPLOY, run
from tests.support.receiver import wait_until
from tests.support.server import free_port

pytestmark = pytest.mark.slow

GROUPS = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
RULES = {rule["alert"]: rule["expr"] for group in GROUPS for rule in group["rules"]}
FRAUD = 'vllm:poc_validations_total{kind="vote",verdict="fraud"}'
HONEST = FRAUD.replace("fraud", "honest")
ROUND, NONCES = "vllm:poc_round_active{}", "vllm:poc_nonces_total{}"
FAILED = 'vllm:poc_callback_attempts_total{outcome="failed"}'
DROPPED = 'vllm:poc_artifacts_dropped_total{reason="%s"}'
REPLAYS = 'vllm:replays_total{status="%d"}'
QUEUED = "vllm:poc_queued_nonces{}"
PATH = 'vllm:poc_path{scheme="prefill",path="%s"}'
CHECKS = 'vllm:poc_self_checks_total{scheme="prefill",subject="%s",outcome="failed"}'
ZERO, ONE, RISING = "0x60", "1x60", "0+5x60"


def late(value, steps=3):
    """Zero, and then `value` for the last `steps` of 60 steps of 10 s."""
    return f"0x{60 - steps} {value}x{steps - 1}"


# The alert that must be the only one to fire at the end, and the series until then.
CASES = [
    ("PocVotesAgainstEveryone", {FRAUD: late(3), HONEST: ZERO}),
    (None, {FRAUD: late(2), HONEST: ZERO}),
    (None, {FRAUD: late(5), HONEST: late(40)}),
    (None, {FRAUD.replace('"vote"', '"check"'): late(9), FRAUD: ZERO, HONEST: ZERO}),
    ("PocVotesLost", {FRAUD.replace("fraud", "abstained"): late(1)}),
    ("PocVotesLost", {FRAUD.replace("fraud", "failed"): late(1)}),
    ("PocCallbacksDropped", {'vllm:poc_callbacks_dropped_total{reason="x"}': late(1)}),
    ("PocValidationFallsBehind", {QUEUED: ONE, ROUND: ZERO}),
    (None, {QUEUED: ONE, ROUND: late(1, 18), NONCES: RISING}),
    ("ReplaysFail", {REPLAYS % 400: late(6), REPLAYS % 200: late(2)}),
    (None, {REPLAYS % 400: late(6), REPLAYS % 200: late(20), REPLAYS % 503: RISING}),
    ("PocRoundEarnsNothing", {ROUND: late(1, 11), NONCES: ZERO}),
    (None, {ROUND: late(1, 8), NONCES: ZERO}),
    (None, {ROUND: late(1, 14), NONCES: late(600, 7)}),
    ("PocArtifactsLost", {DROPPED % "rejected": late(1)}),
    (None, {DROPPED % "stopped": late(100)}),
    ("PocReceiverUnreachable", {ROUND: ONE, NONCES: RISING, FAILED: RISING}),
    (None, {ROUND: ONE, NONCES: RISING, FAILED: late(4)}),
    ("PocNonFiniteResults", {"vllm:poc_non_finite_vectors_total{}": late(1)}),
    ("PocSelfCheckFailed", {CHECKS % "round": late(1), PATH % "fast": ONE}),
    ("PocSteppedDown", {CHECKS % "paths": ONE, PATH % "eager": ONE}),
    (None, {CHECKS % "paths": ZERO, PATH % "eager": ONE, PATH % "fast": ZERO}),
    ("PocSchemeRefused", {PATH % "fast": ZERO, PATH % "plain": ZERO}),
    ("ReplicaDown", {"up{}": "1x40 0x19"}),
    (None, {"up{}": ZERO}),
]


def test_each_alert_fires_for_its_fault_and_not_for_a_near_miss(
    prometheus_bin, tmp_path
):
    assert {alert for alert, _ in CASES} == {None, *RULES}
    target = '{job="vllm-poc",node="n",instance="n:5001",'
    tests = [
        {
            "name": f"{alert} for {series}",
            "interval": "10s",
            "input_series": [
                {"series": name.replace("{", target), "values": values}
                for name, values in series.items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "10m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}]
                    * bool(alert),
                }
            ],
        }
        for alert, series in CASES
    ]
    suite = {"rule_files": [f"{DEPLOY}/alerts.yml"], "evaluation_interval": "10s"}
    (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite | {"tests": tests}))
    run(prometheus_bin / "promtool", "test", "rules", tmp_path / "suite.yml")
    run(prometheus_bin / "promtool", "check", "config", DEPLOY / "prometheus.yml")


@pytest.fixture
def query(prometheus_bin, served, tmp_path):
    """Asks a Prometheus that has our configuration, with `served` as its replica."""
    config = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(DEPLOY / name) for name in config["rule_files"]]
    [node] = config["scrape_configs"][0]["static_configs"]
    node["targets"] = [served.url.removeprefix("http://")]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def query(text):
        reply = requests.get(
            f"http://{address}/api/v1/query", {"query": text}, timeout=60
        )
        reply.raise_for_status()
        return reply.json()["data"]["result"]

    def has_scraped():
        with suppress(requests.RequestException):
            return query("up == 1")

    command = [prometheus_bin / "prometheus", f"--web.listen-address={address}"]
    command += ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_until(has_scraped, 120)
            yield query
        finally:
            process.terminate()


def test_every_query_finds_data_on_a_mining_server(query, served, receiver):
    with served.mining(url=receiver.url):
        wait_until(
            lambda: query("increase(vllm:poc_artifacts_delivered_total[1m]) > 0")
        )
    for scheme in {}, {"decode": True, "max_tokens": 2}:
        found = served.generate(range(4), **scheme)
        for prover in "key", "a", "b", "c":
            served.validate(found, url=receiver.url, public_key=prover, **scheme)
    replay = {"messages": [{"role": "user", "content": "Hi"}], "enforced_str": "Ho"}
    served.ok("/v1/chat/completions", replay | {"max_tokens": 8})
    wait_until(lambda: query('increase(vllm:replays_total{status="200"}[1m]) > 0'))
    wait_until(lambda: query('ALERTS{alertname="PocVotesAgainstEveryone"}'))

    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    texts = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(texts) >= len(panels)
    for text in texts:
        text = text.replace("$node", "mlnode").replace("$__rate_interval", "5m")
        values = [float(sample["value"][1]) for sample in query(text)]
        assert values, text
        assert all(map(math.isfinite, values)), text
    # promtool cannot see a rule that names a series which no server has. Only a failed
    # callback makes its own series.
    for selector in re.findall(r"vllm:\w+(?:{.*?})?", "".join(RULES.values())):
        if "callback_attempts" in selector:
            selector = selector.replace("failed", "delivered")
        assert query(selector), selector
