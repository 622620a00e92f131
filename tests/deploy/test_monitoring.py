"""The rules and the dashboard, under the real Prometheus."""

import json
import math
import re
import subprocess
from contextlib import ExitStack, suppress

import pytest
import requests
import yaml

from tests.deploy.conftest import DEPLOY, run
from tests.support.client import POW
from tests.support.receiver import wait_until
from tests.support.server import free_port

pytestmark = pytest.mark.slow

GROUPS = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
FRAUD = 'vllm:poc_validations_total{kind="vote",verdict="fraud"}'
HONEST = FRAUD.replace("fraud", "honest")
ROUND, PAID = "vllm:poc_round_active{}", "vllm:poc_artifacts_delivered_total{}"
STEPS, MINING = "vllm:poc_steps_total{}", 'vllm:poc_mining{scheme="%s"}'
BUILD = 'vllm:poc_build_info{model="m",cards="%s",commit="%s"}'
FAULTS = 'vllm:poc_round_faults_total{fault="%s"}'
NONCES = "vllm:poc_nonces_total{}"
LAST = 'vllm:poc_round_%s{scheme="decode"}'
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


def on(nodes, series):
    """The same series on other nodes than `n`."""
    return {(name, f"n{i}"): values for name, values in series.items() for i in nodes}


def mining(rate, scheme="prefill", cards="H100"):
    """A round that began 160 s ago."""
    series = {ROUND: late(1, 16), MINING % scheme: late(1, 16)}
    counts = dict.fromkeys((NONCES, PAID), f"0x44 {rate}+{rate}x15")
    return series | counts | {BUILD % (cards, "a"): ONE}


def ended(early_share, seconds=185):
    """A server's first round, which ended a minute ago."""
    last = {"early_share": early_share, "seconds": seconds}
    series = {LAST % name: f"_x55 {value}x5" for name, value in last.items()}
    return series | {MINING % "decode": "0x35 1x18 0x5"}


def after_an_upgrade(rate):
    """Such a round, after one at a rate of 100 on another commit."""
    rounds = "0 1x18 0x24 1x15"
    return {
        ROUND: rounds,
        MINING % "prefill": rounds,
        PAID: RISING,
        NONCES: f"0+100x19 1900x24 {rate}+{rate}x15",
        BUILD % ("H100", "a"): "1x30 stale",
        BUILD % ("H100", "b"): "_x31 1x29",
    }


# The alert that must be the only one to fire at the end, and the series until then. No
# round in them is older than the window's 185 s, unless it is a challenge.
CASES = [
    ("PocVotesAgainstEveryone", {FRAUD: late(3), HONEST: ZERO}),
    (None, {FRAUD: late(2), HONEST: ZERO}),
    (None, {FRAUD: late(5), HONEST: late(40)}),
    (None, {FRAUD.replace('"vote"', '"check"'): late(9), FRAUD: ZERO, HONEST: ZERO}),
    ("PocVotesLost", {FRAUD.replace("fraud", "abstained"): late(1)}),
    ("PocVotesLost", {FRAUD.replace("fraud", "failed"): late(1)}),
    ("PocVotesLost", {FRAUD.replace("fraud", "cancelled"): late(1)}),
    ("PocFleetVotesAgainstEveryone", on(range(40), {FRAUD: late(2), HONEST: ZERO})),
    (None, on(range(40), {FRAUD: late(1), HONEST: late(2)})),
    (None, on(range(2), {FRAUD: late(2), HONEST: ZERO})),
    ("PocCallbacksDropped", {'vllm:poc_callbacks_dropped_total{reason="x"}': late(1)}),
    ("PocValidationFallsBehind", {QUEUED: ONE, ROUND: ZERO}),
    (None, {QUEUED: ONE, ROUND: late(1, 18), PAID: RISING}),
    ("ReplaysFail", {REPLAYS % 400: late(6), REPLAYS % 200: late(2)}),
    (None, {REPLAYS % 400: late(6), REPLAYS % 200: late(20), REPLAYS % 503: RISING}),
    ("PocRoundEarnsNothing", {ROUND: late(1, 7), PAID: ZERO, STEPS: RISING}),
    (None, {ROUND: late(1, 6), PAID: ZERO, STEPS: RISING}),
    (None, {ROUND: ONE, PAID: late(600, 9), STEPS: RISING}),
    ("PocRoundStalls", {ROUND: late(1, 5), PAID: late(9, 5), STEPS: late(9, 5)}),
    (None, {ROUND: late(1, 2), PAID: ZERO, STEPS: ONE}),
    (None, {ROUND: late(1, 9), PAID: RISING, STEPS: ZERO}),
    ("PocRoundLost", {FAULTS % "refused": late(1, 1)}),
    ("PocRoundLost", {FAULTS % "failed": late(1, 1)}),
    ("PocMissesRound", {ROUND: ZERO} | on([1], {ROUND: late(1, 5)})),
    (None, {ROUND: ZERO} | on([1], {ROUND: late(1, 3)})),
    (None, {ROUND: "0x40 1x17 0x1"} | on([1], {ROUND: late(1, 18)})),
    (None, on(range(9), {ROUND: ZERO}) | {ROUND: late(1, 18)}),
    ("PocBelowItsPeers", mining(50) | on([1, 2], mining(100))),
    (None, mining(70) | on([1, 2], mining(100))),
    (None, mining(50) | on([1, 2], mining(100, cards="B200"))),
    (None, mining(50, "decode") | on([1, 2], mining(100))),
    ("PocBelowItsPast", after_an_upgrade(50)),
    (None, after_an_upgrade(70)),
    ("PocEarlyShareLow", ended(0.1)),
    (None, ended(0.2)),
    (None, ended(0, seconds=5)),
    ("PocArtifactsLost", {DROPPED % "rejected": late(1)}),
    (None, {DROPPED % "stopped": late(100)}),
    ("PocReceiverUnreachable", {ROUND: ONE, PAID: RISING, FAILED: RISING}),
    (None, {ROUND: ONE, PAID: RISING, FAILED: late(4)}),
    ("PocNonFiniteResults", {"vllm:poc_non_finite_vectors_total{}": late(1)}),
    ("PocSelfCheckFailed", {CHECKS % "round": late(1), PATH % "fast": ONE}),
    ("PocSteppedDown", {CHECKS % "paths": ONE, PATH % "eager": ONE}),
    (None, {CHECKS % "paths": ZERO, PATH % "eager": ONE, PATH % "fast": ZERO}),
    ("PocSchemeRefused", {PATH % "fast": ZERO, PATH % "plain": ZERO}),
    ("ReplicaDown", {"up{}": "1x55 0x4"}),
    (None, {"up{}": "1x58 0x1"}),
    ("ReplicaNeverUp", {"up{}": ZERO} | on([1], {ROUND: late(1, 5)})),
    (None, {"up{}": ZERO} | on([1], {ROUND: ZERO})),
    ("NodeSilent", {"up{}": "1x53"}),
    (None, {"up{}": "1x57"}),
]
# The same, with the minutes at which to look, for series with a step of 2 minutes.
LONG_CASES = [
    ("ReplicaNeverUp", {"up{}": ZERO}, 22),
    (None, {"up{}": ZERO}, 18),
    ("PocNoRounds", {ROUND: "0x800"}, 26 * 60 + 2),
    (None, {ROUND: "0x100 1 0x700"}, 26 * 60 + 2),
    (None, {ROUND: "0x800"}, 60),
]


def _case(alert, series, minutes=10, interval="10s"):
    inputs = []
    for key, values in series.items():
        name, node = (key, "n") if isinstance(key, str) else key
        target = f'{{job="vllm-poc",node="{node}",instance="{node}:5001",'
        inputs.append({"series": name.replace("{", target), "values": values})
    fired = {"labels": f'{{alertname="{alert}"}}', "value": 1}
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minutes}m",
        "exp_samples": [fired] * bool(alert),
    }
    name = f"{alert} for {series}"[:400]
    return {
        "name": name,
        "interval": interval,
        "input_series": inputs,
        "promql_expr_test": [check],
    }


def test_each_alert_fires_for_its_fault_and_not_for_a_near_miss(
    prometheus_bin, tmp_path
):
    tested = {alert for alert, *_ in CASES + LONG_CASES}
    assert tested == {rule.get("alert") for rule in RULES}
    for interval, tests in {
        "10s": [_case(*case) for case in CASES],
        "2m": [_case(*case, "2m") for case in LONG_CASES],
    }.items():
        suite = {"rule_files": [f"{DEPLOY}/alerts.yml"], "tests": tests}
        suite["evaluation_interval"] = interval
        (tmp_path / "suite.yml").write_text(yaml.safe_dump(suite))
        run(prometheus_bin / "promtool", "test", "rules", tmp_path / "suite.yml")


def _agent(variables):
    """Its flags and its configuration, with the variables filled in as Compose does."""
    compose = yaml.safe_load((DEPLOY / "compose.metrics.yml").read_text())
    [service], [config] = compose["services"].values(), compose["configs"].values()
    assert "ports" not in service
    text = re.sub(
        r"\$\$|\$\{(\w+):\?.*?}", lambda m: variables.get(m[1], "$"), config["content"]
    )
    return service["command"], text


@pytest.fixture
def query(prometheus_bin, served, tmp_path):
    """Asks the fleet's Prometheus, to which the agents of two nodes report.

    On each, `served` is the first replica. Node `b` lacks its second.
    """
    address = f"127.0.0.1:{free_port()}"

    def query(text):
        reply = requests.get(
            f"http://{address}/api/v1/query", {"query": text}, timeout=60
        )
        reply.raise_for_status()
        return reply.json()["data"]["result"]

    def has_heard():
        with suppress(requests.RequestException):
            return len(query("up")) == 3

    def start(*flags):
        command = [prometheus_bin / "prometheus", *flags]
        process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path))
        stack.callback(process.kill)

    is_third = "version 3." in run(prometheus_bin / "promtool", "--version")
    with ExitStack() as stack:
        start(
            f"--config.file={DEPLOY}/prometheus.yml",
            f"--web.listen-address={address}",
            "--web.enable-remote-write-receiver",
            "--storage.tsdb.path=data",
        )
        for count, node in enumerate("ab", 1):
            variables = {"FLEET_NODE": node, "FLEET_REPLICAS": str(count)}
            variables["FLEET_PROMETHEUS"] = f"http://{address}"
            (mode, _), text = _agent(variables | {"FLEET_MANAGER": "manager"})
            config = yaml.safe_load(text)
            config["global"]["scrape_interval"] = "1s"
            # A last rule leads each address to a port of this test's.
            config["scrape_configs"][0]["relabel_configs"] += [
                {
                    "source_labels": ["__address__"],
                    "regex": pattern,
                    "target_label": "__address__",
                    "replacement": target,
                }
                for pattern, target in [
                    ("manager:5001", served.url.removeprefix("http://")),
                    ("manager:.*", f"127.0.0.1:{free_port()}"),
                ]
            ]
            (tmp_path / f"{node}.yml").write_text(yaml.safe_dump(config))
            start(
                "--agent" if is_third else mode,
                f"--config.file={node}.yml",
                f"--storage.agent.path={node}",
                "--web.listen-address=127.0.0.1:0",
            )
        wait_until(has_heard, 120)
        yield query


def test_every_query_finds_data_on_a_mining_server(query, served, receiver):
    replicas = {each["metric"]["instance"]: each["value"][1] for each in query("up")}
    assert replicas == {"a:5001": "1", "b:5001": "1", "b:5002": "0"}
    with served.mining(url=receiver.url):
        wait_until(
            lambda: query("increase(vllm:poc_artifacts_delivered_total[1m]) > 0")
        )
        wait_until(lambda: query("vllm:poc_mining == 1"))
    served.post(f"{POW}/init/generate", served.body(model="another"))
    for scheme in {}, {"decode": True, "max_tokens": 2}:
        found = served.generate(range(4), **scheme)
        for prover in "key", "a", "b", "c":
            served.validate(found, url=receiver.url, public_key=prover, **scheme)
    replay = {"messages": [{"role": "user", "content": "Hi"}], "enforced_str": "Ho"}
    served.ok("/v1/chat/completions", replay | {"max_tokens": 8})
    wait_until(lambda: query('increase(vllm:replays_total{status="200"}[1m]) > 0'))
    for alert in "PocVotesAgainstEveryone", "PocRoundLost":
        wait_until(lambda name=alert: query(f'ALERTS{{alertname="{name}"}}'))
    [build] = query('vllm:poc_build_info{node="a"}')
    assert re.fullmatch("[0-9a-f]{7,}(-dirty)?|unknown", build["metric"]["commit"])

    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    texts = [target["expr"] for panel in panels for target in panel.get("targets", ())]
    assert len(texts) >= len(panels)
    for text in texts:
        text = text.replace("$node", "a").replace("$__rate_interval", "5m")
        values = [float(sample["value"][1]) for sample in query(text)]
        assert values, text
        assert all(map(math.isfinite, values)), text
    # promtool cannot see a rule that names a series which no server has. Only a failed
    # callback makes its own series.
    for selector in re.findall(
        r"vllm:\w+(?:{.*?})?", " ".join(r["expr"] for r in RULES)
    ):
        if "callback_attempts" in selector:
            selector = selector.replace("failed", "delivered")
        assert query(selector), selector
