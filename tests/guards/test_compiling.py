"""A grammar that takes too long to compile is refused, and harms nothing else."""

import mmap
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from unittest.mock import Mock

import psutil
import pytest

from vllm.exceptions import VLLMValidationError
from vllm.guards import bounded, compiling
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.structured_output import backend_xgrammar
from vllm.v1.structured_output.backend_outlines import (
    validate_structured_output_request_outlines,
)

LIMIT = "VLLM_REGEX_COMPILATION_TIMEOUT_S"


def doubling(depth):
    """Each level doubles the work of xgrammar's converter, and of outlines'."""
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": ["array", "array"], "items": schema}
    return schema


def test_a_slow_schema_gets_400_while_others_are_served(served):
    body = {"prompt": "x", "structured_outputs": {"json": doubling(40)}}
    with ThreadPoolExecutor(1) as pool:
        slow, num_served = pool.submit(served.post, "/v1/completions", body), 0
        while num_served < 3:
            num_served += len(served.greedy([5], 1))
        assert not slow.done()
    assert slow.result().status_code == 400
    assert "limit of 5 s" in slow.result().text
    stream = served.post("/v1/completions", body | {"stream": True})
    assert "limit of 5 s" in stream.text
    body["structured_outputs"]["json"] = doubling(2)
    assert served.ok("/v1/completions", body)["choices"][0]["text"].startswith("[")


def test_under_the_profile_a_slow_schema_is_the_nodes_fault(monkeypatch):
    monkeypatch.setenv(LIMIT, "1")
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    outputs = StructuredOutputsParams(json=doubling(40))
    with pytest.raises(compiling.TooSlow, match="limit of 1 s") as raised:
        validate_structured_output_request_outlines(
            SamplingParams(structured_outputs=outputs)
        )
    assert raised.value.http_status == 503
    assert raised.value.request_error.to_exception().status_code == 503


@pytest.mark.parametrize(
    ("given", "num_here", "grammar"),
    [({"regex": "a+[0-7]"}, 0, None), ({"choice": ["xy"]}, 1, 'root ::= "xy"')],
)
def test_the_server_repeats_a_conversion_only_if_it_changes_the_request(
    monkeypatch, given, num_here, grammar
):
    converter = Mock(wraps=backend_xgrammar.xgr.Grammar)
    monkeypatch.setattr(backend_xgrammar.xgr, "Grammar", converter)
    monkeypatch.setattr(compiling, "_HELPERS", bounded.Helpers())
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**given))
    backend_xgrammar.validate_xgrammar_grammar(params)
    assert len(converter.method_calls) == num_here
    assert params.structured_outputs.grammar == grammar


def test_a_grammar_that_fails_its_trial_gets_upstreams_error():
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="(a"))
    with pytest.raises(VLLMValidationError, match="Failed to transform regex"):
        backend_xgrammar.validate_xgrammar_grammar(params)


def test_the_core_gives_up_on_a_grammar_and_bounds_what_runs_on(monkeypatch):
    monkeypatch.setattr(compiling, "FIT_FACTOR", 0.001)
    monkeypatch.setattr(compiling, "MAX_OVERDUE", 2)
    wait, done = compiling.with_deadline(threading.Event.wait), threading.Event()
    statuses = []
    try:
        for _ in range(3):
            with pytest.raises(compiling.TooSlow) as raised:
                wait(done)
            statuses.append(raised.value.http_status)
    finally:
        done.set()
    assert statuses == [400, 400, 503]


def hoard():
    # Mapped, since malloc may reuse memory that this process has freed and still holds.
    kept = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    time.sleep(30)
    return len(kept)


def test_a_helper_is_reused_until_it_takes_too_much_memory(monkeypatch):
    monkeypatch.setattr(bounded, "MAX_BYTES", 100 << 20)
    helpers = bounded.Helpers()
    pid = helpers.call(1000, os.getpid)
    assert helpers.call(1000, os.getpid) == pid != os.getpid()
    # On a busy machine, the helper may run long before its parent does again.
    send = Connection.send
    monkeypatch.setattr(Connection, "send", lambda *a: (send(*a), time.sleep(1)))
    with pytest.raises(bounded.Overrun):
        helpers.call(1000, hoard)
    assert not psutil.pid_exists(pid)
