"""The manual's list of refused classes is the survey's."""

import re
import subprocess
import sys

import pytest

from tests.support.data import ROOT

pytestmark = pytest.mark.slow

ACCEPTED = {
    "MiniMaxM2ForCausalLM": "ran",
    "LongcatFlashNgramForCausalLM": "ran",
    # Their kernels for the four residual streams have no form for shapes alone.
    "DeepseekV4ForCausalLM": "built",
    "Glm5NextForConditionalGeneration": "built",
}


def test_the_survey_refuses_what_the_manual_lists():
    section = (ROOT / "docs/support.md").read_text().split("## The survey")[1]
    rows = re.findall(r"^\| (`.*`) \|", section.split("\n## ")[0], re.MULTILINE)
    refused = re.findall(r"`(\w+)`", " ".join(rows))
    assert len(refused) > 10
    command = [sys.executable, "-m", "tests.survey", *ACCEPTED, *refused]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    verdicts = dict(line.split("\t")[:2] for line in output.split("\n") if "\t" in line)
    assert verdicts == ACCEPTED | dict.fromkeys(refused, "refused")
