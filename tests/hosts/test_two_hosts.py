"""The case that CI runs. `other_ways.py` has the rest."""

import pytest

from tests.hosts.trial import DECODE, run, with_nnodes

pytestmark = pytest.mark.slow


def test_a_pipeline_is_as_one_host_and_reports_a_cut(alone):
    run(alone, with_nnodes, "--pipeline-parallel-size=2", "cut_off", DECODE)
