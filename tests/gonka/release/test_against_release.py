"""This fork under the profile, against the real front end of vLLM 0.30."""

import tarfile
from collections import Counter

import pytest

from tests.gonka.release import limits, models
from tests.gonka.release.chats import chats, misfits
from tools import upstream
from tools.common import cache_dir, sha256
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

pytestmark = pytest.mark.slow

VERSION = "0.30.0"
SHA256 = "5f8f4e890c042ffa1c3e103f81c35e2d96f60a0a175ac43a4adbae7006bef62b"
NUM_CHATS = 500


def unpack_release(folder):
    """Its Python files alone, which run on this environment's libraries."""
    downloads = cache_dir() / "downloads"
    archive = downloads / f"vllm-{VERSION}.tar.gz"
    if not archive.exists():
        downloads.mkdir(parents=True, exist_ok=True)
        archive = upstream._download("vllm", VERSION, ".tar.gz", downloads)
    assert sha256(archive) == SHA256, f"delete {archive} to download it again"
    with tarfile.open(archive) as files:
        wanted = (
            file
            for file in files
            if file.name.startswith(f"vllm-{VERSION}/vllm/")
            and file.name.endswith(".py")
        )
        files.extractall(folder, wanted, filter="data")
    return folder / f"vllm-{VERSION}"


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases")
    jobs = {
        name: {
            "flags": models.save(name, folder / name),
            "bodies": chats(name, NUM_CHATS),
        }
        for name in models.MODELS
    }
    fields = [*ChatCompletionRequest.model_fields, "return_assistant_tokens_mask"]
    jobs["deepseek"]["bodies"] += misfits(fields)
    jobs["limits"] = {
        "flags": models.save("minimax", folder / "limits", limits.VOCABULARY),
        "bodies": limits.requests(0, 600),
    }
    path = str(unpack_release(folder))
    theirs = models.run_front_end(
        jobs, folder, PYTHONPATH=path, VLLM_TARGET_DEVICE="cpu"
    )
    ours = models.run_front_end(jobs, folder, VLLM_POC_PROFILE="gonka")
    assert theirs.pop("release") != ours.pop("release")
    return {
        name: list(zip(job["bodies"], theirs[name], ours[name], strict=True))
        for name, job in jobs.items()
    }


@pytest.mark.parametrize("model", models.MODELS)
def test_prompts_masks_settings_and_refusals_are_the_same(outcomes, model):
    kinds = Counter()
    for body, theirs, ours in outcomes[model]:
        kinds[theirs["status"], theirs.get("masks") is not None] += 1
        if theirs["status"] == 200:
            assert ours == theirs, body
        elif theirs["status"] < 500:
            assert ours["status"] == theirs["status"], (body, theirs)
    # Where 0.30 fails, there is neither an answer nor a refusal to match.
    assert kinds.pop((500, False), 0) < kinds.total() / 25
    for kind in (200, False), (200, True), (400, False):
        assert kinds[kind] > NUM_CHATS / 5


def overflows_a_table(body):
    """The release admits these, and then its default model runner raises."""
    stops = body.get("stop_token_ids", []) if body.get("min_tokens") else []
    lists = body.get("logit_bias", {}), body.get("allowed_token_ids", [])
    return max(*map(len, lists), len({*stops, models.EOS} if stops else ())) > 1024


def test_the_guards_refuse_nothing_that_the_release_serves(outcomes):
    kinds = Counter()
    for body, theirs, ours in outcomes["limits"]:
        status = theirs["status"]
        if status == 200 and body.get("top_k") == 2**64:
            status = 400  # The release fails next, as it sends this to its engine.
        elif status == 200 and overflows_a_table(body):
            status = 503
        assert ours["status"] == status, (body, theirs, ours)
        kinds[status] += 1
        if status == 200:
            settings = theirs["settings"]
            penalty = min(max(settings["repetition_penalty"], 1e-30), 1e30)
            top_p = max(settings["top_p"], 2**-126)
            settings |= {"repetition_penalty": penalty, "top_p": top_p}
            assert ours == theirs, body
    assert min(kinds[200], kinds[400], 20 * kinds[503]) > 200
