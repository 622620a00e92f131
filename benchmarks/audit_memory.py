"""The peak memory of `vllm poc audit`: `python -m benchmarks.audit_memory`.

It audits logs of several sizes on a server with a tiny model. It needs Linux.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.replay.network import CHAT, REPLAY_FLAGS, chat
from tests.support import tiny_models
from tests.support.server import ONE_PROCESS, Server

# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
_COMMAND = """
import sys
from vllm.poc.cli import main
main(sys.argv[1:])
print(open("/proc/self/status").read(), file=sys.stderr)
"""
_PADDING = "x" * 50_000  # A record then has the size of a real one.


def peak_bytes(server: Server, log: Path, count: int) -> int:
    request = chat(server, logprobs=False, top_logprobs=None)
    rest = {"response": server.ok(CHAT, request), "padding": _PADDING}
    with log.open("w") as file:
        for index in range(count):  # Each has its own user, as repeats are not audited.
            record = {"request": request | {"user": str(index)}} | rest
            print(json.dumps(record), file=file)
    arguments = ["audit", str(log), "--json", "--url", server.url]
    command = [sys.executable, "-c", _COMMAND, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(json.loads(done.stdout)["answers"]) == count, done.stderr
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", done.stderr)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 1000, 5000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, log = (
            tiny_models.save("qwen3", Path(folder, "tiny")),
            Path(folder, "log"),
        )
        with Server(model, *REPLAY_FLAGS, "--max-num-seqs=16", env=ONE_PROCESS) as up:
            for count in args.counts:
                peak, size = peak_bytes(up, log, count) / 1e6, log.stat().st_size / 1e6
                print(f"{count:,} answers, {size:,.0f} MB: {peak:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
