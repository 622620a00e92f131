import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm.poc.engine.policy import Demand, StepPolicy

BOTH = Demand(chat=True, poc=True)


def test_poc_runs_only_when_chat_has_nothing_to_run():
    policy = StepPolicy(0)
    policy.charge(poc=False, seconds=1000)
    assert not policy.poc_goes(BOTH)
    assert not policy.poc_goes(Demand(chat=False, poc=False))
    assert policy.poc_goes(Demand(chat=False, poc=True))


def test_stalled_chat_lends_poc_one_step_unless_it_is_between_tokens():
    policy = StepPolicy(0)
    policy.launched(
        Demand(chat=True, poc=True, chat_in_flight=True), poc=False, empty=True
    )
    assert not policy.poc_goes(BOTH)
    policy.launched(BOTH, poc=False, empty=True)
    assert policy.poc_goes(BOTH)
    policy.launched(BOTH, poc=True, empty=False)
    assert not policy.poc_goes(BOTH)


@given(st.floats(0.05, 0.95), st.floats(0.01, 0.1), st.floats(0.01, 2))
def test_poc_gets_its_share_whatever_the_steps_cost(share, chat_seconds, poc_seconds):
    policy, spent = StepPolicy(share), {False: 0.0, True: 0.0}
    while sum(spent.values()) < 200:
        poc = policy.poc_goes(BOTH)
        seconds = poc_seconds if poc else chat_seconds
        policy.launched(BOTH, poc, empty=False)
        policy.charge(poc, seconds)
        spent[poc] += seconds
    assert spent[True] / sum(spent.values()) == pytest.approx(share, abs=0.01)


def test_poc_without_room_is_starved_but_lets_chat_run():
    policy = StepPolicy(0.5)
    policy.charge(poc=False, seconds=1)
    policy.launched(BOTH, poc=True, empty=True)
    assert policy.poc_is_starved
    assert not policy.poc_goes(BOTH)
    policy.forgive()
    assert not policy.poc_is_starved
    policy.launched(BOTH, poc=False, empty=False)
    assert not policy.poc_goes(BOTH)
