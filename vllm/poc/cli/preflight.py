"""The checks of `vllm poc selftest --reference`: the server against a trusted file."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm.fork.commands.client import Reply
from vllm.fork.commands.report import Table
from vllm.poc import hardware
from vllm.poc.cli import flags, reference, verdicts
from vllm.poc.cli.checks import Check
from vllm.poc.cli.client import PocClient
from vllm.poc.cli.recording import Recording
from vllm.poc.validation import StatTest


@dataclass(frozen=True)
class Findings:
    checks: dict[str, Check] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    rows: Table = field(default_factory=list)
    may_go_on: bool = True


def _flavour(launch: Reply | None) -> Check:
    """Fail if the CPU build runs on a machine with a GPU.

    A server without `/v1/poc/launch` is assumed to run from this command's own install.
    """
    if launch is None:
        subject, is_cpu = "this command's install", hardware.is_cpu_flavour()
        has_gpu = hardware.has_gpu()
    else:
        subject, is_cpu = "the server", launch["device"] == "cpu"
        has_gpu = launch["has_gpu"]
    if is_cpu and has_gpu:
        return Check(
            False,
            f"{subject} runs on the CPU, though its machine has an NVIDIA GPU; install "
            "again with VLLM_TARGET_DEVICE=cuda",
        )
    return Check(True, f"{subject} runs on {'the CPU' if is_cpu else 'GPUs'}")


def _flag_rows(differences: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    for each in differences:
        here, there = each.get("server", "not told"), each.get("reference")
        here, there = ("not set" if side is None else side for side in (here, there))
        yield "flag differs", f"{each['flag']}: {here} here, {there} in the reference"
    if not differences:
        yield "flags", "the same as the reference's"


def _remedies(differences: list[dict[str, Any]], launch: Reply | None) -> list[str]:
    """What would bring a server's arithmetic nearer to the reference's."""
    found = [
        f"{each['flag']} {each['reference']}, as in the reference"
        for each in differences
        if "reference" in each
    ]
    if launch and not launch["profile"]:
        found.append("VLLM_POC_PROFILE=gonka, which picks the network's kernels")
    return [
        *found,
        "POC_PATH=plain, which computes as the network's validators do",
        "another --moe-backend or --attention-backend, as `vllm poc tune` does",
    ]


async def run(
    client: PocClient, recording: Recording, test: StatTest, max_chance: float
) -> Findings:
    """Flags that differ are only reported, as the place to look if artifacts differ."""
    launch = await client.launch()
    checks = {"flavour": _flavour(launch)}
    if not checks["flavour"].passed:  # On a CPU, a real model would take days.
        return Findings(checks, may_go_on=False)
    differences = None
    if launch is None:
        flag_rows = [("flags", "not compared: the server does not tell its own")]
    elif not recording.additional_args:
        flag_rows = [("flags", "not compared: the reference states none")]
    else:
        differences = flags.differences(flags.parse(recording.additional_args), launch)
        flag_rows = [*_flag_rows(differences)]
    standing = await reference.stand(client, recording, test, max_chance)
    fields = {
        "file": recording.name,
        **standing.fields(),
        "flag_differences": differences,
    }
    rows = [
        (standing.quantity, verdicts.summary_text(verdicts.summary(standing.gaps))),
        ("room", standing.room()),
    ]
    if not standing.passed and standing.fitness.n_mismatch:
        fields["try"] = remedies = _remedies(differences or [], launch)
        flag_rows += [("try", remedy) for remedy in remedies]
    checks["reference"] = Check(standing.passed, standing.evidence())
    return Findings(checks, {"reference": fields}, rows + flag_rows)
