#!/usr/bin/env bash
# Installs this checkout's CUDA flavour into a virtual environment of its own.
#
# Usage: [PYTHON=python3] deploy/install.sh FOLDER [flags of `vllm download-kernels`]
set -euo pipefail

if [[ $# -eq 0 || $1 == -* ]]; then
    echo "usage: $0 FOLDER [flags of 'vllm download-kernels']" >&2
    exit 1
fi
prefix=$(realpath --canonicalize-missing "$1")
shift
checkout=$(realpath "$(dirname "$0")/..")
python=${PYTHON:-python3}

# An image that holds another vLLM may hold that one's paths and pinned versions too.
unset PYTHONPATH PIP_CONSTRAINT UV_CONSTRAINT UV_OVERRIDE

"$python" -m venv --without-pip "$prefix"
"$python" -m pip --python "$prefix/bin/python" install --quiet pip uv

# Without bytecode, each of a server's processes takes twice as long to start.
export UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1}

# An image is built without a GPU, where the default would be the CPU flavour.
VLLM_TARGET_DEVICE=cuda "$prefix/bin/uv" pip install --python "$prefix/bin/python" \
    --reinstall-package vllm "$checkout"

# Otherwise FlashInfer fetches and compiles them at each new container's first start.
# The `vllm` command exits if it finds no device. This one needs none, and it picks the
# kernels by torch's CUDA version.
VLLM_TARGET_DEVICE=cpu "$prefix/bin/vllm" download-kernels "$@"
