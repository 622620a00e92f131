"""The image's steps, without a container engine."""

import os
import re
import shlex
import shutil
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from tests.deploy.conftest import DEPLOY, run
from tests.support.data import ROOT
from tools.common import PIN

DOCKERFILE = (DEPLOY / "Dockerfile").read_text().replace("\\\n", "")


def test_the_dockerfile_and_its_script_pass_their_linters():
    env = os.environ | {"PATH": f"{sysconfig.get_path('scripts')}:{os.environ['PATH']}"}
    run("hadolint", DEPLOY / "Dockerfile", env=env)
    run("shellcheck", *DEPLOY.glob("*.sh"), env=env)


def test_each_build_has_a_tag_of_its_own_that_names_its_version(tmp_path):
    (tmp_path / "docker").write_text(f'#!/bin/sh\necho "$@" | tee {tmp_path}/words\n')
    (tmp_path / "docker").chmod(0o755)
    env = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = "make", "--no-print-directory", "image", "BASE=base:1", "ARGS=--pull"
    first = run(*command, cwd=ROOT, env=env)
    time.sleep(1)
    [tag] = run(*command, cwd=ROOT, env=env).splitlines()
    assert tag != first.strip()
    words = (tmp_path / "words").read_text()
    commit = re.search(r"POC_BUILD_COMMIT=(\S+)", words)[1]
    assert tag.startswith(f"mlnode-poc:{PIN.version}-poc.{PIN.revision}-{commit}-")
    assert re.fullmatch(r"[\w-]+:\w[\w.-]{,127}", tag)
    assert all(w in words for w in ("BASE_IMAGE=base:1", f"--tag {tag} --pull ."))


def copy_context(folder):
    """Only what Docker would be sent."""
    allowed = re.findall(
        r"^!(.+)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M
    )
    for name in allowed:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        copy = shutil.copytree if (ROOT / name).is_dir() else shutil.copy
        copy(ROOT / name, folder / name)


@pytest.mark.slow
def test_the_script_installs_what_the_images_variables_start(tmp_path, request):
    request.addfinalizer(lambda: shutil.rmtree(tmp_path))  # It holds gigabytes.
    copy_context(tmp_path / "src")
    script, prefix = re.search(r"(/src/\S+) (\S+)", DOCKERFILE).groups()
    # The SM120 kernels have their own tests, and FlashInfer's are on its own site.
    env = os.environ | {
        "CUDACXX": "none",
        "UV_COMPILE_BYTECODE": "0",
        "PYTHON": sys.executable,
        "POC_BUILD_COMMIT": "abc1234",
    }
    env.pop("VLLM_TARGET_DEVICE", None)  # As in a build, which has no GPU either.
    output = run(f"{tmp_path}{script}", f"{tmp_path}{prefix}", "--dry-run", env=env)
    for kernels in "cubin", "jit-cache":
        assert re.search(
            rf"{tmp_path}{prefix}/.* install .*flashinfer-{kernels}==", output
        )

    [line] = re.findall(r"^ENV (.+)", DOCKERFILE, re.M)
    image = dict(word.split("=") for word in shlex.split(line))
    probe = (
        f"import {image['MLNODE_VLLM_MODULE']}, vllm.poc.service.routes\n"
        "from vllm.gonka.profile import is_on\n"
        "print(vllm.__version__, is_on(), vllm.__file__)"
    )
    python = f"{tmp_path}{image['VLLM_PYTHON_PATH']}"
    output = run(python, "-c", probe, env=env | image, cwd=tmp_path)
    version, has_profile, location = output.splitlines()[-1].split()
    assert (version, has_profile) == (f"{PIN.version}+poc.{PIN.revision}", "True")
    assert location.startswith(f"{tmp_path}{prefix}/")
    assert Path(location).with_name("fork").joinpath("COMMIT").read_text() == "abc1234"
