"""Usage: python -m tests.survey [ARCHITECTURE...]

Prints a line for each class and a count for each verdict. Fails if PoC lets in a model
that it would get wrong.
"""

import logging
import os
import sys
import warnings
from collections import Counter
from dataclasses import astuple


def main(architectures):
    # Both are read at import. Some default configurations name a model on the hub, and
    # the CPU flavour would hide Triton from the models that import it.
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET="1")
    from tests.survey.trial import examine, workshop
    from vllm.model_executor.models import registry

    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    every = registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS
    verdicts = Counter()
    with workshop():
        for architecture in architectures or sorted(every):
            finding = examine(architecture)
            verdicts[finding.verdict] += 1
            print(architecture, *astuple(finding), sep="\t", flush=True)
    print(dict(verdicts))
    return "WRONG" in verdicts


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
