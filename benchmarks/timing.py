"""Interleaved timing, so that a machine's drift falls on every case alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def interleave(
    cases: Mapping[str, Callable[[], object]],
    rounds: int,
    wait: Callable[[], object] = lambda: None,
    rest: float = 0.0,
) -> dict[str, list[float]]:
    """Seconds per round for each case, after a warm-up. `wait` drains a device.

    `rest` seconds pass before each case.
    """
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for index in range(rounds + 1):
        for name in cases if index % 2 else reversed(list(cases)):
            time.sleep(rest)
            wait()
            start = time.perf_counter()
            cases[name]()
            wait()
            seconds[name].append(time.perf_counter() - start)
    return {name: values[1:] for name, values in seconds.items()}


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def report(title: str, values: list[float], unit: str, target: str = "") -> None:
    """Print the median, then the range."""
    figure = f"{median(values):.4g} {unit} ({min(values):.4g} to {max(values):.4g})"
    print(
        f"  {title:<34}{figure:<40}{target and f'target {target}'}".rstrip(), flush=True
    )
