import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm.fork.seeds import child_seed, valid_seeds


@pytest.mark.parametrize("strict", [False, True])
@given(st.data())
def test_children_have_stocks_seed_where_it_works_and_a_valid_one_elsewhere(
    strict, data
):
    valid = valid_seeds(strict)
    near = data.draw(st.sampled_from([valid.start, 0, valid.stop]))
    seed = data.draw(
        st.integers(near - 9, near + 9).filter(lambda s: s in valid and s != -1)
    )
    children = [child_seed(seed, index, strict) for index in range(12)]
    assert len(set(children)) == 12
    for index, child in enumerate(children):
        assert child in valid
        assert child != -1
        if seed + index in valid and seed + index != -1:
            assert child == seed + index
