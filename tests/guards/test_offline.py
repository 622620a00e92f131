import pytest

from tests.support import zygote
from tests.support.server import FORKED, INTERPRETED, ONE_PROCESS


@pytest.mark.slow
@pytest.mark.parametrize("env", [{}, INTERPRETED | ONE_PROCESS], ids=["cpu", "gpu"])
def test_the_offline_llm_and_its_core_are_guarded(wide_model, env):
    env = env | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo"}
    zygote.run("-m", "tests.guards.offline", wide_model, env=FORKED | env)
