"""Histograms. matplotlib is slow to import, so it loads only for a plot."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from vllm.fork.commands.report import CommandError, printable
from vllm.poc.cli import writing

DISTANCE = "L2 distance between a nonce's two vectors"
MARGIN = "a nonce's largest margin"
_SUFFIXES = (".png", ".svg", ".pdf")
_NUM_BINS = 50
_COLOURS = {
    "honest": ("#0072b2", "#009e73", "#56b4e9", "#332288", "#44aa99", "#117733"),
    "cheating": ("#d55e00", "#cc79a7", "#e69f00", "#882255", "#aa4499", "#661100"),
}


@dataclass(frozen=True)
class Series:
    label: str
    values: np.ndarray
    kind: str = "honest"


def check(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise CommandError(f"--plot {path} must end in one of {', '.join(_SUFFIXES)}")
    writing.check_writable(path)


def histogram(
    path: Path, series: Sequence[Series], threshold: float | None, quantity: str
) -> None:
    from matplotlib.artist import Artist
    from matplotlib.figure import Figure

    finite = [one.values[np.isfinite(one.values)] for one in series]
    top = max(threshold or 0, *(values.max(initial=0) for values in finite))
    edges = np.linspace(0, 1.05 * top or 1, _NUM_BINS + 1)
    figure = Figure((7, 3.6 + 0.2 * len(series)), dpi=100, layout="constrained")
    axes = figure.subplots()
    colours = {kind: cycle(choices) for kind, choices in _COLOURS.items()}
    handles: list[Artist] = []
    labels = []
    for one, values in zip(series, finite, strict=True):
        shares = 100 * np.histogram(values, edges)[0] / max(len(values), 1)
        colour = next(colours[one.kind])
        area = axes.stairs(shares, edges, fill=True, linewidth=1)
        area.set(facecolor=(colour, 0.3), edgecolor=colour)
        handles.append(area)
        labels.append(f"{printable(one.label)} ({len(values):,} nonces)")
    if threshold is not None:
        handles.append(axes.axvline(threshold, color="black", linestyle="--"))
        labels.append(f"dist_threshold {threshold:g}")
    axes.set(xlabel=quantity, ylabel="% of nonces", xlim=(0, edges[-1]))
    axes.spines[["top", "right"]].set_visible(False)
    legend = figure.legend(
        handles, labels, loc="outside lower center", frameon=False, fontsize="small"
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # A file's name may hold "$".
    with writing.atomically(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower())
