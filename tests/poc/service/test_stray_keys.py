"""Keys that were meant as fields, which it would be a loss to ignore."""

import pytest

from tests.support.client import POW

URL = "http://127.0.0.1:9"
JOB = {"nonces": [1], "wait": True}
CLAIM = {"artifacts": [{"nonce": 1, "vector_b64": ""}]}
STRAYS = [
    ("init/generate", {"callback_url": URL}, "did you mean url?"),
    ("init/generate", {"URL": URL}, "did you mean url?"),
    ("init/generate", {"groupId": 1}, "did you mean group_id?"),
    ("generate", JOB | {"validations": CLAIM}, "did you mean validation?"),
    ("generate", JOB | CLAIM, "did you mean validation.artifacts?"),
    ("generate", JOB | {"dist_threshold": 0.4}, "stat_test.dist_threshold?"),
    ("generate", JOB | {"stat_test": {"threshold": 0.4}}, "no field 'threshold'"),
    (
        "generate",
        JOB | {"validation": {"artifacts": [{"nonce": 1, "vector": ""}]}},
        "'vector' and no vector_b64",
    ),
]


@pytest.mark.parametrize(("route", "fields", "words"), STRAYS)
def test_it_is_refused_or_under_the_profile_logged(
    node, log, monkeypatch, route, fields, words
):
    reply = node.post(f"{POW}/{route}", node.body(**fields))
    assert (reply.status_code, words in reply.text) == (400, True)
    assert not node.engine.paths

    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    before = log().count(words)  # A refused round is logged too.
    node.ok(f"{POW}/{route}", node.body(**fields))
    assert log().count(words) == before + 1


def test_a_key_that_resembles_no_missing_field_changes_nothing(node):
    extras = {"comment": "x", "trace_id": 3, "url": None}
    assert node.generate([1], **extras) == node.generate([1])
