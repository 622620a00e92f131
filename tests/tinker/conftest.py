import pytest

pytest.register_assert_rewrite("tests.tinker.support")


@pytest.fixture(scope="session")
def oracle(tiny_model):
    from tests.support.oracle import Oracle

    return Oracle(tiny_model("qwen3"))
