# The network's node image with this fork beside its own engine. `make image` builds it.
ARG BASE_IMAGE
FROM ${BASE_IMAGE}

# The build applies our patches with git, in any version.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git \
    && rm -rf /var/lib/apt/lists/*

# The system's Python, and not the node manager's environment.
ARG PYTHON=/usr/bin/python3.12
# The build is not sent the repository, so it cannot ask git.
ARG POC_BUILD_COMMIT
RUN --mount=type=bind,target=/src,readwrite \
    --mount=type=cache,target=/root/.cache \
    UV_LINK_MODE=copy /src/deploy/install.sh /opt/vllm-poc

# The manager starts `$VLLM_PYTHON_PATH -m $MLNODE_VLLM_MODULE`. Its entry point and
# its PATH stay as they are.
ENV VLLM_PYTHON_PATH=/opt/vllm-poc/bin/python \
    MLNODE_VLLM_MODULE=vllm.poc.mlnode \
    VLLM_POC_PROFILE=gonka
