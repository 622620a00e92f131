"""How a cheat's mean distance depends on the challenge and on the quantiser.

`python -m benchmarks.detection_spread` prints a table of those distances. It runs
the oracle and no server, so it also shows that the engine plays no part in the figures.
"""

import numpy as np

from benchmarks.detection import BASE_MODEL, BLOCKS, MODEL, rounded
from tests.support.oracle import Oracle, vector

# The study's own challenge, and that of the network's reference artifacts.
CHALLENGES = {BLOCKS[0]: "vllm-poc-public-key", "TEST_BLOCK": "test_pub_keys"}
NUM_NONCES = SEQ_LEN = 64
QUANTISERS = {
    "int8, a scale for each row": (8, 0),
    "int8, a scale for each 64 weights": (8, 64),
    "int4, a scale for each 64 weights": (4, 64),
}


def vectors(oracle: Oracle) -> np.ndarray:
    mined = (
        oracle.artifacts(range(NUM_NONCES), *challenge, SEQ_LEN)
        for challenge in CHALLENGES.items()
    )
    return np.array([[vector(artifact) for artifact in each] for each in mined])


def print_row(name: str, differences: np.ndarray) -> None:
    cells = (
        f"{d.mean():.3f} ± {d.std(ddof=1) / NUM_NONCES**0.5:.3f}"
        for d in np.linalg.norm(differences, axis=-1)
    )
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    oracle = Oracle(MODEL)
    honest = vectors(oracle)
    linear = {
        name: weight.clone()
        for name, weight in oracle.model.state_dict().items()
        if name.endswith("_proj.weight")
    }
    print(f"| Prover | {' | '.join(CHALLENGES)} |\n|---|---|---|")
    for title, quantiser in QUANTISERS.items():
        weights = {name: rounded(w, *quantiser) for name, w in linear.items()}
        oracle.model.load_state_dict(weights, strict=False)
        print_row(title, vectors(oracle) - honest)
    print_row("base", vectors(Oracle(BASE_MODEL)) - honest)


if __name__ == "__main__":
    main()
