"""`vllm poc compare` takes linear time: `python -m benchmarks.compare`."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.detection import poc
from benchmarks.timing import interleave, ratios, report
from vllm.poc import artifacts

HEADER = {"block_hash": "block", "public_key": "key", "seq_len": 1024, "k_dim": 12}
HEADER |= {"dtype": "float32"}
PER_CALLBACK = 100


def write_pair(folder: Path, count: int) -> list[Path]:
    """A file in order, and callbacks in any order. Half of the nonces mismatch."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(count, 12)) / 12**0.5
    a, b = folder / f"{count}.json", folder / f"{count}.jsonl"
    whole = [artifacts.encode(*row) for row in enumerate(vectors)]
    a.write_text(json.dumps(HEADER | {"artifacts": whole}))
    vectors[::2] *= -1
    with b.open("w") as file:
        for nonces in np.array_split(rng.permutation(count), count // PER_CALLBACK):
            batch = [artifacts.encode(n, vectors[n]) for n in nonces.tolist()]
            print(json.dumps(HEADER | {"artifacts": batch}), file=file)
    return [a, b]


def compare(paths: list[Path], count: int) -> None:
    found = poc("compare", *paths)
    assert (found["n_total"], found["n_mismatch"]) == (count, count // 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    counts = [10_000, 100_000, 1_000_000]
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            f"{count:,}": partial(compare, write_pair(Path(folder), count), count)
            for count in counts
        }
        seconds = interleave(cases, args.rounds)
    each = [
        [1e6 * value / count for value in seconds[f"{count:,}"]] for count in counts
    ]
    for count, values in zip(counts, each, strict=True):
        report(f"{count:,} nonces", values, "µs each")
    report("a million against 100,000, each", ratios(each[2], each[1]), "times", "1")


if __name__ == "__main__":
    main()
