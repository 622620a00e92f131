"""The rules for using the engine, without one."""

import asyncio
import logging
from types import SimpleNamespace

import pytest

from vllm.exceptions import GracefulHTTPError, RetryableRequestError
from vllm.fork import refusal_log
from vllm.fork.access import Access, State, Use
from vllm.replay.service.running import undisturbed

GO, WAIT = "go", "wait"
USES = Use.INFERENCE, Use.REPLAY, Use.JOB, Use.PROOF, Use.SWITCH
EXPECTED = {
    "": (GO, GO, GO, GO, GO),
    "ROUND": (GO, GO, GO, GO, 409),
    "ROUND ROUND_OWNS_ENGINE": (503, 503, GO, GO, 409),
    "JOBS": (GO, GO, GO, GO, 409),
    "SWITCHING": (WAIT, 503, WAIT, 409, GO),
    "PERTURBED": (GO, 503, GO, 409, GO),
    "PERTURBED MIXED": (503, 503, 503, 409, GO),
    "PERTURBED MIXED SWITCHING": (WAIT, 503, WAIT, 409, GO),
    "STOPPING SWITCHING": (503, 503, 503, 503, 503),
}


def answer(access, use):
    try:
        return GO if access.check(use) else WAIT
    except GracefulHTTPError as error:
        return error.http_status


@pytest.mark.parametrize("states", EXPECTED)
def test_the_table(states):
    access = Access()
    for name in states.split():
        access.set(State[name], True)
    assert tuple(answer(access, use) for use in USES) == EXPECTED[states]


def test_a_waiting_request_is_judged_again_when_the_wait_ends():
    async def main():
        access = Access()
        access.set(State.SWITCHING, True)
        waiting = asyncio.create_task(access.admit(Use.INFERENCE))
        await asyncio.sleep(0)
        access.set(State.STOPPING, True)
        with pytest.raises(GracefulHTTPError, match="shutting down"):
            await asyncio.wait_for(waiting, 60)

    asyncio.run(main())


def test_a_groups_requests_pass_a_switch_that_began_after_it():
    async def main():
        access = Access()
        async with access.together():
            access.set(State.SWITCHING, True)
            await asyncio.wait_for(asyncio.create_task(access.admit(Use.INFERENCE)), 60)
            assert access.num_groups == 1
        assert access.num_groups == 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(access.admit(Use.INFERENCE), 0.01)

    asyncio.run(main())


def test_a_replay_gives_no_output_after_a_perturbation_that_was_undone():
    access = Access()

    async def results():
        for is_perturbed in (False, True):
            access.set(State.PERTURBED, is_perturbed, "perturb-1")
            access.set(State.PERTURBED, False)
            yield SimpleNamespace(outputs=[])

    async def main():
        checked = undisturbed(results(), access, num_perturbations=0)
        await anext(checked)
        with pytest.raises(RetryableRequestError, match="weights changed"):
            await anext(checked)

    asyncio.run(main())


def test_a_rounds_refusal_is_logged_without_a_traceback_and_a_fault_with_one(
    monkeypatch, caplog
):
    monkeypatch.setattr(logging.getLogger("vllm"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", False)
    monkeypatch.setattr(caplog.handler, "filters", [])
    refusal_log.install()
    access = Access()
    access.set(State.ROUND_OWNS_ENGINE, True)
    for use in Use.INFERENCE, "no use":
        try:
            access.check(use)
        except Exception:
            logging.getLogger("vllm.route").exception("Error in the stream")
    refusal, fault = caplog.records
    assert (refusal.levelname, refusal.exc_info) == ("WARNING", None)
    assert "poc_generation_active" in refusal.getMessage()
    assert (fault.levelname, fault.exc_info[0]) == ("ERROR", KeyError)
