"""What an audit detects on SmolLM2-135M-Instruct: `python -m benchmarks.audit`.

Executors answer the same prompts, and a validator in float32 audits each answer once.
A shorter length is judged on that answer's first tokens, whose scores do not depend on
the later ones. It prints the tables of docs/detection.md, and draws their plot.

Its default folder is complete, so only another `--folder` starts servers. Results are
saved batch by batch, and a later run adds only what the folder lacks.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import answers
from benchmarks.answers import Json
from benchmarks.detection import checkpoint
from tests.support.data import ROOT
from tests.support.server import Server
from vllm.gonka import audits
from vllm.gonka.models import OTHER_MODELS

LENGTHS = [10, 20, 30, 50, 75, 100, 150, 200, 300]
TABLE_LENGTHS = [30, 100, 300]
# Honest scores have a long tail, so a threshold stands this far above their mean.
DEVIATIONS = 4
CALIBRATION, HONEST = "calibration", "honest"
_NUM_CALIBRATION_SUBJECTS = 8
_LIMITS = OTHER_MODELS.miss_rate, OTHER_MODELS.gap_limit


@dataclass(frozen=True)
class Case:
    title: str
    source: str
    """The file of answers that it sends."""
    asked: Json = field(default_factory=dict)
    """Where the request that the validator knows differs from the one that was run."""


CASES = {
    CALIBRATION: Case("honest, on the calibration prompts", CALIBRATION),
    HONEST: Case("honest, in bfloat16", HONEST),
    "int8": Case("int8 weights", "int8"),
    "int4": Case("int4 weights", "int4"),
    "base": Case("the base model", "base"),
    "temperature-1.0": Case("temperature 0.7 for 1.0", HONEST, {"temperature": 1.0}),
    "temperature-0.8": Case("temperature 0.7 for 0.8", HONEST, {"temperature": 0.8}),
    "seed": Case("another seed", HONEST, {"seed": 1}),
    "disguised": Case("int4 tokens with the true logprobs", "disguised"),
}


def scores(executed: Json, audited: Json, temperature: float) -> Json:
    """What each test would see if the answer ended at each of LENGTHS."""
    gaps = np.array(audited["audit"]["gaps"])
    assert len(gaps) == LENGTHS[-1], "the answer ended early"
    margins = np.minimum(gaps * temperature, audited["audit"]["margin_clip"])
    similarities = answers.similarities(executed, audited)
    return {
        "misses": [int(np.count_nonzero(gaps[:n])) for n in LENGTHS],
        "max_gap": [round(gaps[:n].max(), 3) for n in LENGTHS],
        "mean_margin": [round(margins[:n].mean(), 6) for n in LENGTHS],
        "similarity": [round(similarities[n - 1], 5) for n in LENGTHS],
    }


@contextmanager
def on_demand(weights: str, dtype: str) -> Iterator[Callable[[], Server]]:
    """A server that starts only if something is asked of it."""
    with ExitStack() as stack:

        def start() -> Server:
            model = stack.enter_context(checkpoint(weights))
            return stack.enter_context(answers.serve(model, dtype))

        yield cache(start)


class Study:
    def __init__(self, folder: Path, num_honest: int, num_others: int) -> None:
        self._folder = folder
        self._counts = dict.fromkeys(CASES, num_others) | {HONEST: num_honest}

    def load(self, kind: str, name: str) -> list[Json]:
        path = self._folder / f"{kind}.{name}.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [json.loads(line) for line in lines[: self._counts[name]]]

    def _extend(self, kind: str, name: str, make: Callable[[slice], list]) -> None:
        count = self._counts[name]
        for start in range(len(self.load(kind, name)), count, answers.BATCH):
            made = make(slice(start, min(start + answers.BATCH, count)))
            with (self._folder / f"{kind}.{name}.jsonl").open("a") as file:
                file.writelines(json.dumps(each) + "\n" for each in made)

    @staticmethod
    def _requests(name: str, part: slice) -> list[Json]:
        cut = _NUM_CALIBRATION_SUBJECTS
        is_held_out = name != CALIBRATION
        subjects = answers.SUBJECTS[cut:] if is_held_out else answers.SUBJECTS[:cut]
        prompts = answers.prompts(subjects)
        if part.stop > len(prompts):
            raise SystemExit(f"There are only {len(prompts)} prompts for {name}.")
        return [answers.request(prompt, LENGTHS[-1]) for prompt in prompts[part]]

    def _execute(self, server: Callable[[], Server], name: str, part: slice) -> list:
        bodies = self._requests(name, part)
        if name == "disguised":  # A replay of the cheap tokens gives their logprobs.
            cheap = map(answers.claim, self.load("answers", "int4")[part])
            bodies = [body | claim for body, claim in zip(bodies, cheap, strict=True)]
        return answers.ask(server(), bodies)

    def _audit(self, server: Callable[[], Server], name: str, part: slice) -> list:
        case = CASES[name]
        executed = self.load("answers", case.source)[part]
        bodies = [
            body | case.asked | answers.claim(reply) | {"audit": True}
            for body, reply in zip(self._requests(name, part), executed, strict=True)
        ]
        audited = answers.ask(server(), bodies)
        temperatures = [body["temperature"] for body in bodies]
        return list(map(scores, executed, audited, temperatures))

    def run(self) -> None:
        if all(len(self.load("audit", n)) == self._counts[n] for n in CASES):
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        executors = [(name, "float32", [name]) for name in ("int4", "int8", "base")]
        executors.append((HONEST, "bfloat16", [CALIBRATION, HONEST, "disguised"]))
        for weights, dtype, names in executors:
            with on_demand(weights, dtype) as server:
                for name in names:
                    self._extend("answers", name, partial(self._execute, server, name))
        with on_demand(HONEST, "float32") as server:
            for name in CASES:
                self._extend("audit", name, partial(self._audit, server, name))


class Judge:
    """Three tests. Each says, for every answer and length, whether it accuses."""

    def __init__(self, study: Study) -> None:
        self.scores = {
            name: {key: np.array([row[key] for row in rows]) for key in rows[0]}
            for name in CASES
            if (rows := study.load("audit", name))
        }
        trusted = self.scores.pop(CALIBRATION)
        margins, similarities = trusted["mean_margin"], trusted["similarity"]
        self.most_margin = margins.mean(0) + DEVIATIONS * margins.std(0, ddof=1)
        spread = DEVIATIONS * similarities.std(0, ddof=1)
        self.least_similarity = similarities.mean(0) - spread
        self.tests: dict[str, Callable[[Json], np.ndarray]] = {
            "Audit, by the network's rule": lambda found: (
                ~np.vectorize(audits.passes)(
                    LENGTHS, found["misses"], found["max_gap"], *_LIMITS
                )
            ),
            "Audit, by the mean margin": lambda found: (
                found["mean_margin"] > self.most_margin
            ),
            "Logprob comparison": lambda found: (
                found["similarity"] < self.least_similarity
            ),
        }

    def print_tables(self) -> None:
        columns = [LENGTHS.index(length) for length in TABLE_LENGTHS]
        print(f"| Executor | Answers | {' | '.join(self.tests)} |\n{'|---' * 5}|")
        for name, found in self.scores.items():
            counts = (test(found).sum(0)[columns] for test in self.tests.values())
            cells = " | ".join(", ".join(map(str, each)) for each in counts)
            print(f"| {CASES[name].title} | {len(found['misses'])} | {cells} |")

        print("\n| Executor | Misses | Largest gap | Mean margin | Similarity |")
        print("|---" * 5 + "|")
        digits = {"misses": 0, "max_gap": 1, "mean_margin": 4, "similarity": 3}
        for name, found in self.scores.items():
            cells = " | ".join(
                "{1:.{n}f} ({0:.{n}f} to {2:.{n}f})".format(
                    *np.quantile(found[key][:, -1], [0, 0.5, 1]), n=n
                )
                for key, n in digits.items()
            )
            print(f"| {CASES[name].title} | {cells} |")
        allowed = audits.allowance(LENGTHS[-1], OTHER_MODELS.miss_rate)
        print(
            f"| *the threshold* | {allowed} | {OTHER_MODELS.gap_limit} "
            f"| {self.most_margin[-1]:.4f} | {self.least_similarity[-1]:.3f} |"
        )

    def plot(self, path: Path) -> None:
        """A panel for each executor, since most lines would coincide at 100%."""
        figure = Figure((9.6, 5.4), dpi=100, layout="constrained")
        panels = figure.subplots(2, 4, sharex=True, sharey=True)
        styles = [
            {"color": "#0072b2", "linewidth": 4.5, "alpha": 0.55},
            {"color": "#000000", "linewidth": 1.2, "marker": "."},
            {"color": "#d55e00", "linewidth": 1.8, "linestyle": "--"},
        ]
        for axes, (name, found) in zip(panels.flat, self.scores.items(), strict=True):
            for (title, test), style in zip(self.tests.items(), styles, strict=True):
                axes.plot(LENGTHS, 100 * test(found).mean(0), label=title, **style)
            title = f"{CASES[name].title}\n{len(found['misses'])} answers"
            axes.set_title(title, loc="left", fontsize="small")
            axes.set(xscale="log", ylim=(-5, 105))
            axes.set_xticks([10, 30, 100, 300], ["10", "30", "100", "300"])
            axes.xaxis.set_minor_locator(NullLocator())
            axes.grid(alpha=0.3)
            axes.spines[["top", "right"]].set_visible(False)
        figure.supxlabel("Length of the answer, in tokens", fontsize="medium")
        figure.supylabel("Answers accused, %", fontsize="medium")
        handles = panels.flat[0].get_legend_handles_labels()
        figure.legend(*handles, loc="outside upper center", ncols=3, frameon=False)
        figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=ROOT / "benchmarks/recordings")
    parser.add_argument("--plots", type=Path, help="default: the folder")
    parser.add_argument("--honest", type=int, default=64, help="held-out answers")
    parser.add_argument("--count", type=int, default=32, help="those of other cases")
    args = parser.parse_args()
    if args.count > args.honest:
        parser.error("--count exceeds --honest, whose answers some cheats reuse")
    study = Study(args.folder, args.honest, args.count)
    study.run()
    judge = Judge(study)
    judge.print_tables()
    judge.plot((args.plots or args.folder) / "audit.png")


if __name__ == "__main__":
    main()
