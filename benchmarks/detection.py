"""What PoC detects on SmolLM2-135M-Instruct: `python -m benchmarks.detection`.

It mines whichever files its folder lacks, with `vllm poc mine`. Then it prints the
tables of docs/detection.md, from `vllm poc compare` and `calibrate`, and draws the
plots. Its default folder is complete, so only another `--folder` starts servers.
"""

import argparse
import io
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

from tests.support.data import ROOT
from tests.support.server import ONE_PROCESS, Server
from vllm.poc import cli

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"
BLOCKS = [f"block-{number}" for number in range(1, 7)]
SIGMAS = {f"sigma-{s}": s for s in (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02)}
# Bits, and the weights that share a scale; 0 is a whole row.
QUANTISED = {"int8": (8, 0), "int4": (4, 64)}
HONEST = ["float32-alone", "bfloat16"]
CHEATING = [*QUANTISED, "base", *SIGMAS]
# The network's strictest settings.
THRESHOLD, P_MISMATCH = 0.2, 0.1


def poc(*args: object) -> dict[str, Any]:
    with redirect_stdout(io.StringIO()) as output:
        cli.main([*map(str, args), "--json"])
    if not output.getvalue():
        raise SystemExit(f"vllm poc {args[0]} failed")
    return json.loads(output.getvalue())


def rounded(weight: torch.Tensor, bits: int, group: int) -> torch.Tensor:
    """Quantised to the nearest symmetric step, and back in float32."""
    groups = weight.float().reshape(-1, group or weight.shape[1])
    scales = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / scales).round().nan_to_num() * scales).reshape(weight.shape)


@contextmanager
def checkpoint(case: str) -> Iterator[str]:
    if case not in QUANTISED:
        yield BASE_MODEL if case == "base" else MODEL
        return
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safe*"]))
    with tempfile.TemporaryDirectory() as folder:
        for path in source.glob("*.json"):
            shutil.copyfile(path, Path(folder, path.name))
        weights = {
            name: rounded(w, *QUANTISED[case]) if name.endswith("_proj.weight") else w
            for name, w in load_file(source / "model.safetensors").items()
        }
        save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
        yield folder


class Study:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args

    def file(self, case: str, block: str = BLOCKS[0]) -> Path:
        return self.args.folder / f"{case}.{block}.json"

    def pair(self, case: str, block: str = BLOCKS[0]) -> list[Path]:
        return [self.file("float32", block), self.file(case, block)]

    def mine(self, weights: str, runs: list[tuple[str, str]]) -> None:
        """Every server claims to run MODEL, as a cheating host would."""
        if not (runs := [run for run in runs if not self.file(*run).exists()]):
            return
        flags = ["--enable-poc", f"--served-model-name={MODEL}"]
        flags += ["--poc-callback-interval=1"]
        flags += ["--dtype=bfloat16"] * (weights == "bfloat16")
        flags += ["--enable-perturb"] * any(case in SIGMAS for case, _ in runs)
        with checkpoint(weights) as model, Server(model, *flags, env=ONE_PROCESS) as up:
            for case, block in runs:
                command = ["mine", "--url", up.url, "-o", self.file(case, block)]
                command += ["--count", self.args.count, "--seq-len", self.args.seq_len]
                command += ["--block-hash", block]
                command += ["--batch-size=1"] * (case == "float32-alone")
                if case in SIGMAS:
                    up.ok("/perturb", {"seed": 1, "sigma": SIGMAS[case]})
                    poc(*command, "--no-round")
                    up.ok("/reset")
                else:
                    poc(*command)

    def mine_all(self) -> None:
        self.args.folder.mkdir(parents=True, exist_ok=True)
        self.mine("bfloat16", [("bfloat16", block) for block in BLOCKS])
        for case in (*QUANTISED, "base"):
            self.mine(case, [(case, BLOCKS[0])])
        runs = [("float32", block) for block in BLOCKS]
        runs += [(case, BLOCKS[0]) for case in ("float32-alone", *SIGMAS)]
        self.mine("float32", runs)

    def compare(self, case: str, block: str = BLOCKS[0]) -> dict[str, Any]:
        test = ["--dist-threshold", THRESHOLD, "--p-mismatch", P_MISMATCH]
        return poc("compare", *self.pair(case, block), *test)

    def calibrate(self, cases: list[str], *flags: object) -> dict[str, Any]:
        honest = [x for b in BLOCKS for x in ("--honest", *self.pair("bfloat16", b))]
        cheating = [x for case in cases for x in ("--cheating", *self.pair(case))]
        return poc("calibrate", *honest, *cheating, *flags)


def table(title: str, comparisons: dict[str, dict[str, Any]]) -> None:
    print(f"\n| {title} | Mean | Median | 90% | Largest | Beyond {THRESHOLD} | Fraud |")
    print("|---" * 7 + "|")
    for name, found in comparisons.items():
        cells = [f"{found['distances'][k]:.3f}" for k in ("mean", "p50", "p90", "max")]
        cells.append(f"{found['n_mismatch']} of {found['n_total']}")
        cells.append("yes" if found["fraud_detected"] else "no")
        print(f"| {name} | {' | '.join(cells)} |")


def plan_row(name: str, plan: dict[str, Any]) -> str:
    if not plan["separated"]:
        return f"| {name} | does not separate | | | | |"
    cells = [f"{plan[k]:g}" for k in ("dist_threshold", "p_mismatch", "sample_size")]
    cells += [f"{plan[k]:.2g}" for k in ("false_accusation_rate", "missed_fraud_rate")]
    return f"| {name} | {' | '.join(cells)} |"


def ranges(axes: Axes, title: str, comparisons: dict[str, dict[str, Any]]) -> None:
    for row, (name, found) in enumerate(comparisons.items()):
        figures = found["distances"]
        colour = "#d55e00" if name in CHEATING else "#0072b2"
        axes.hlines(row, figures["min"], figures["max"], colour, linewidth=1.5)
        axes.plot(figures["p50"], row, "o", color=colour)
        axes.plot(figures["p90"], row, "|", color=colour, markersize=9)
    axes.axvline(THRESHOLD, color="black", linestyle="--", linewidth=1)
    axes.set_yticks(range(len(comparisons)), list(comparisons))
    axes.set_ylim(len(comparisons) - 0.5, -0.5)
    axes.set_title(title, loc="left", fontsize="medium")
    axes.grid(axis="x", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "benchmarks/recordings")
    parser.add_argument("--plots", type=Path, help="default: the folder")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--seq-len", type=int, default=64)
    args = parser.parse_args()
    plots = args.plots or args.folder
    study = Study(args)
    study.mine_all()

    cases = {case: study.compare(case) for case in (*HONEST, *CHEATING)}
    blocks = {block: study.compare("bfloat16", block) for block in BLOCKS}
    table("Prover", cases)
    table("Block hash", blocks)
    print("\n| Cheat | Threshold | p_mismatch | Sample | False accusations | Missed |")
    print("|---" * 6 + "|")
    for case in CHEATING:
        print(plan_row(case, study.calibrate([case])))
    plan = study.calibrate(["int4", "base"], "--plot", plots / "calibration.png")
    print(plan_row("int4 and base", plan))

    figure = Figure((7, 6), dpi=100, layout="constrained")
    heights = [len(cases), len(blocks)]
    top, bottom = figure.subplots(2, sharex=True, height_ratios=heights)
    ranges(top, "Honest provers (blue) and changed weights (orange)", cases)
    ranges(bottom, "The honest bfloat16 prover, by block hash", blocks)
    bottom.set_xlabel(
        "L2 distance from float32: range, median (dot) and 90th percentile (tick)\n"
        f"The dashed line is the network's strictest threshold, {THRESHOLD}"
    )
    figure.savefig(plots / "detection.png")


if __name__ == "__main__":
    main()
