import pytest

pytest.register_assert_rewrite("tests.hosts.trial")


@pytest.fixture(scope="session")
def alone(tiny_model):
    """What one host gives."""
    from tests.hosts.trial import on_one_host

    return on_one_host(tiny_model("qwen3_moe"))
