"""The decode scheme's requests and verdicts."""

from types import SimpleNamespace

import pytest

from tests.support.client import POW
from tests.support.receiver import wait_until
from vllm.poc import seeds
from vllm.poc.service.decoding import Decoding
from vllm.poc.service.errors import PocError
from vllm.poc.service.schemas import Params

DECODE = {"decode": True, "max_tokens": 6}


@pytest.fixture
def node(serve):
    return serve(hidden_size=256)


def moved(artifact, distance):
    """On the pretend engine, its margin is `distance` hundredths."""
    first, *rest = artifact["k_points_steps"]
    first += distance if first < 8 else -distance
    return artifact | {"k_points_steps": [first, *rest]}


def test_both_spellings_choose_it_and_the_prefill_scheme_ignores_max_tokens(node):
    [artifact] = node.generate([4], **DECODE)
    assert artifact.keys() == {"nonce", "vector_b64", "k_points_steps"}
    assert (artifact["vector_b64"], len(artifact["k_points_steps"])) == ("", 7)
    again = node.generate([4], scheme="decode", max_tokens=6, poc_stronger_rng=True)
    assert again == [artifact]
    plain = node.generate([4], decode=False, scheme=None, max_tokens=0)
    assert plain == node.generate([4])


def test_rounds_and_queued_jobs_call_back(node, receiver):
    with node.mining(url=receiver.url, **DECODE):
        wait_until(receiver.artifacts)
    mined = receiver.artifacts()[:5]
    assert mined == node.generate([a["nonce"] for a in mined], **DECODE)
    queued = node.validate(mined, wait=False, url=receiver.url, **DECODE)
    result = node.result(queued["request_id"])
    assert (result["n_total"], result["n_mismatch"]) == (len(mined), 0)
    wait_until(lambda: receiver.accepted("/validated"))
    assert receiver.accepted("/validated")[0]["per_nonce"] == result["per_nonce"]


def test_only_doubtful_nonces_run_again_and_their_second_run_decides(node):
    honest = node.generate(range(3), **DECODE)
    claimed = [honest[0], moved(honest[1], 2), moved(honest[2], 5)]
    node.engine.max_tokens.clear()
    node.engine.stepwise_error = 0.0007
    verdict = node.validate(claimed, stat_test={"dist_threshold": 0.0205}, **DECODE)
    # The last run confirms the verdict of fraud.
    assert node.engine.max_tokens == [1, 1, 1, 7, 7]
    assert node.engine.paths[-2:] == ["fast", "plain"]
    margins = [each["mismatch_margin_max"] for each in verdict["per_nonce"]]
    assert margins == pytest.approx([0, 0.0207, 0.05])
    assert (verdict["mismatch_nonces"], verdict["fraud_detected"]) == ([1, 2], True)


def test_the_settings_for_stepwise_only_and_for_the_band(serve):
    for settings, runs in [
        ({"decode_validation": "stepwise"}, [7, 7]),
        ({"decode_recheck": 1}, [1, 1, 7, 7]),
    ]:
        node = serve(hidden_size=256, **settings)
        honest = node.generate(range(2), **DECODE)
        node.engine.max_tokens.clear()
        assert node.validate(honest, **DECODE)["n_mismatch"] == 0
        assert node.engine.max_tokens == runs


@pytest.mark.parametrize(
    "points",
    [
        [],
        [1] * 6,
        [1] * 8,
        "1111111",
        7,
        *([1] * 6 + [p] for p in (16, -1, 1.0, True, None)),
    ],
)
def test_an_impossible_trajectory_is_a_mismatch_and_is_not_run(node, points):
    verdict = node.validate([{"nonce": 3, "k_points_steps": points}], **DECODE)
    [evidence] = verdict["per_nonce"]
    assert (evidence["mismatch"], evidence["mismatch_margin_max"]) == (True, 2.0)
    assert (verdict["n_total"], verdict["mismatch_nonces"]) == (1, [3])
    assert not node.engine.max_tokens


def test_what_we_cannot_compute_is_neither_published_nor_held_against_the_prover(node):
    honest = node.generate(range(3), **DECODE)
    node.engine.non_finite.add(seeds.first_point_seed("block", "key", 1))
    assert node.generate(range(3), **DECODE) == honest[::2]
    verdict = node.validate(honest, **DECODE)
    assert (verdict["n_total"], verdict["excluded_nonces"]) == (2, [1])
    assert [each["nonce"] for each in verdict["per_nonce"]] == [0, 2]
    body = node.body(
        nonces=[1], wait=True, validation={"artifacts": honest[1:2]}, **DECODE
    )
    assert node.post(f"{POW}/generate", body).status_code == 503


def test_all_that_the_kv_cache_holds_when_staggered_is_in_flight_twice(node):
    node.engine.held = True
    with node.mining(batch_size=0, decode=True, seq_len=500, max_tokens=500):
        wait_until(lambda: len(node.engine.requests) >= 10)
        node.status()
        assert len(node.engine.requests) == 10


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"max_tokens": 0}, "needs max_tokens"),
        ({"max_tokens": 4097}, "params.max_tokens"),
        ({"max_tokens": 2024}, "below max_model_len, 2048"),
        ({"scheme": "other"}, "params.scheme"),
        ({"max_tokens": 2000, "nonces": [*range(5000)]}, "exceeds 8388608"),
        ({"validation": {"artifacts": [{"nonce": 0}]}}, "no k_points_steps"),
    ],
)
def test_bad_requests_name_their_cause(node, fields, cause):
    reply = node.post(f"{POW}/generate", node.body(**{"nonces": [0]} | DECODE | fields))
    assert reply.status_code == 400
    assert cause in reply.text


def test_a_narrow_model_is_refused_and_still_mines_vectors(serve):
    node = serve()
    reply = node.post(f"{POW}/init/generate", node.body(**DECODE))
    assert (reply.status_code, "below 256" in reply.text) == (400, True)
    assert node.generate([0])


@pytest.mark.parametrize(
    ("gates", "obstacle", "cause"), [(0, "", "no gate is found"), (2, "lost", "lost")]
)
def test_routing_is_seeded_for_every_gate_or_refused(gates, obstacle, cause):
    decoding = Decoding(
        SimpleNamespace(
            model_config=SimpleNamespace(is_moe=True, get_hidden_size=lambda: 256),
            cache_config=SimpleNamespace(kv_sharing_fast_prefill=False),
        )
    )
    decoding.learn(
        [
            {"stage": 0, "num_gates": gates, "obstacle": ""},
            {"stage": 1, "num_gates": gates, "obstacle": obstacle},
        ]
    )
    with pytest.raises(PocError) as refusal:
        decoding.check(Params(model="m", seq_len=4, **DECODE))
    assert cause in refusal.value.detail
