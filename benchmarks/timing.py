"""Interleaved timing, so that a machine's drift falls on every case alike."""

import math
import time
from collections.abc import Callable, Mapping
from statistics import fmean, median, stdev


def interleave(
    cases: Mapping[str, Callable[[], object]],
    rounds: int,
    wait: Callable[[], object] = lambda: None,
    rest: float = 0.0,
    clock: Callable[[], float] = time.perf_counter,
) -> dict[str, list[float]]:
    """Seconds per round for each case, after a warm-up. `wait` drains a device.

    `rest` seconds pass before each case.
    """
    seconds: dict[str, list[float]] = {name: [] for name in cases}
    for index in range(rounds + 1):
        for name in cases if index % 2 else reversed(list(cases)):
            time.sleep(rest)
            wait()
            start = clock()
            cases[name]()
            wait()
            seconds[name].append(clock() - start)
    return {name: values[1:] for name, values in seconds.items()}


def ratios(numerators: list[float], denominators: list[float]) -> list[float]:
    return [a / b for a, b in zip(numerators, denominators, strict=True)]


def report(title: str, values: list[float], unit: str, target: str = "") -> None:
    """Print the median, then the range."""
    figure = f"{median(values):.4g} {unit} ({min(values):.4g} to {max(values):.4g})"
    print(
        f"  {title:<34}{figure:<40}{target and f'target {target}'}".rstrip(), flush=True
    )


def report_mean(title: str, quotients: list[float], target: str) -> None:
    """Print the geometric mean of many rounds' ratios, and its 95% interval."""
    logs = [math.log(each) for each in quotients]
    mean, error = fmean(logs), 1.96 * stdev(logs) / math.sqrt(len(logs))
    low, high = math.exp(mean - error), math.exp(mean + error)
    figure = f"{math.exp(mean):.3f} x ({low:.3f} to {high:.3f})"
    print(f"  {title:<34}{figure:<40}target {target}", flush=True)
