"""The server that the network's node manager starts, through `MLNODE_VLLM_MODULE`.

It is vLLM's API server under `VLLM_POC_PROFILE=gonka`. This module's name stays the
same when upstream moves its own entry point.
"""

import os
import sysconfig


def main() -> None:
    os.environ["VLLM_POC_PROFILE"] = "gonka"
    # The node manager has activated its own virtual environment, but kernels that are
    # compiled at run time need the `ninja` from ours.
    programs = sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)
    os.environ["PATH"] = os.pathsep.join(programs)

    from vllm.entrypoints.launchers.api_server import entry

    entry.main()


if __name__ == "__main__":
    main()
