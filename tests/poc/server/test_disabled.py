"""Without the flag, the fork is plain vLLM."""

from tests.support import checks
from tests.support.client import POW
from tests.support.oracle import Oracle
from tests.support.server import LOGS_IMPORTS, ONE_PROCESS, Server


def test_no_process_loads_a_feature(tiny_model):
    model = tiny_model("llama")
    with Server(model, env=LOGS_IMPORTS | ONE_PROCESS) as server:
        assert server.greedy(checks.PROMPT, 4) == Oracle(model).greedy(checks.PROMPT, 4)
        assert server.get(f"{POW}/status").status_code == 404
        assert "vllm:poc" not in server.get("/metrics").text
        imported = {line.rpartition("|")[2].strip() for line in server.log.splitlines()}
    assert "vllm.v1.worker.cpu.standalone_model_runner" in imported
    ours = ("poc", "_poc", "perturb", "tinker", "replay", "sm120", "parity")
    prefixes = tuple(f"vllm.{name}" for name in ours)
    assert not [name for name in imported if name.startswith(prefixes)]
