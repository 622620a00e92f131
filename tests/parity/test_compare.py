import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm.parity.compare import Answer, Side, Summary, compare

TOKENS = list(range(10, 30))


def answer(tokens, at=None, rivals=None):
    logprobs = [{token: -1.0, 999: -4.0} for token in tokens]
    if at is not None:
        logprobs[at] |= rivals
    return Answer([1], tokens, logprobs)


def split_at_9(reference_rivals, fork_rivals):
    changed = [*TOKENS[:9], 77, *TOKENS[10:]]
    return compare(
        answer(TOKENS, 9, reference_rivals), answer(changed, 9, fork_rivals), 0.25
    )


def test_a_disagreement_has_its_place_eight_ids_and_both_gaps():
    result = split_at_9({77: -3.0}, {19: -1.5})
    assert (result.outcome, result.exact) == ("disagreement", False)
    assert (result.first_divergence, result.agreement_prefix) == (9, 9)
    assert result.reference == Side([15, 16, 17, 18, 19, 20, 21, 22], 2.0)
    assert result.fork == Side([15, 16, 17, 18, 77, 20, 21, 22], 0.5)


@pytest.mark.parametrize(
    ("fork_rivals", "outcome"),
    [
        ({19: -1.125}, "near-tie"),
        ({19: -2.0}, "disagreement"),
        ({19: 1.0}, "disagreement"),  # The fork did not take its own best token.
        ({999: -1.125}, "disagreement"),  # The gap is only known to exceed this.
    ],
)
def test_a_near_tie_is_close_on_both_sides(fork_rivals, outcome):
    assert split_at_9({77: -1.0}, fork_rivals).outcome == outcome


def test_a_token_outside_the_likeliest_bounds_the_gap():
    side = split_at_9({}, {}).reference
    assert (side.logprob_gap, side.gap_is_lower_bound) == (3.0, True)


def test_a_truncation_is_not_a_disagreement():
    result = compare(answer(TOKENS), answer(TOKENS[:6]), 0.25)
    assert (result.outcome, result.exact) == ("truncation", False)
    assert (result.reference_length, result.fork_length) == (20, 6)
    assert result.fork == Side([12, 13, 14, 15])


def test_drift_shows_even_where_the_tokens_agree():
    result = compare(answer(TOKENS), answer(TOKENS, 3, {13: -1.5}), 0.25)
    assert (result.exact, result.first_divergence) == (True, None)
    assert result.logprob_drift == 0.5


def test_the_summary():
    rows = [compare(answer(TOKENS), answer(TOKENS[:n]), 0.25) for n in (20, 20, 2, 6)]
    assert Summary.of(rows) == Summary(0.5, 2, 12)


@given(*[st.lists(st.integers(0, 1), max_size=5)] * 2)
def test_the_prefix_is_the_longest_that_both_share(ours, theirs):
    result = compare(answer(theirs), answer(ours), 0.25)
    prefix = result.agreement_prefix
    assert result.exact == (ours == theirs)
    assert ours[:prefix] == theirs[:prefix]
    assert result.exact or ours[: prefix + 1] != theirs[: prefix + 1]
