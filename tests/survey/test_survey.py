"""PoC's start-up checks, on some of upstream's real classes."""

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
REFUSED = """
    WhisperForConditionalGeneration DiffusionGemmaForBlockDiffusion
    NemotronLabsDiffusionModel DoryForCausalLM IQuestLoopCoderForCausalLM
    HrmTextForCausalLM Cosmos3EdgeForConditionalGeneration ZayaForCausalLM
    MiMoForCausalLM Qwen4ExpForCausalLM Qwen4ExpForConditionalGeneration
"""


def test_the_survey_refuses_what_the_protocol_cannot_run_on():
    refused = REFUSED.split()
    command = [sys.executable, "-m", "tests.survey", *ACCEPTED, *refused]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    verdicts = dict(line.split("\t")[:2] for line in output.split("\n") if "\t" in line)
    assert verdicts == ACCEPTED | dict.fromkeys(refused, "refused")
