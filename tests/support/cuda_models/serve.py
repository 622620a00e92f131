"""`vllm`'s command line, with a worker that can run those classes."""

from unittest import mock

from vllm.entrypoints.cli.main import main
from vllm.platforms import cpu_build
from vllm.platforms.cpu import CpuPlatform

_check = CpuPlatform.check_and_update_config


def _check_as_with_amx(config):
    """Without AMX it turns off chunked prefill and prefix caching, which hosts use."""
    config.parallel_config.worker_cls = "tests.support.cuda_models.worker.Worker"
    with mock.patch.object(cpu_build, "has_amx", return_value=True):
        _check(config)


# On import, since the engine core checks its configuration again.
CpuPlatform.check_and_update_config = staticmethod(_check_as_with_amx)

if __name__ == "__main__":
    main()
