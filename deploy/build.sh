#!/usr/bin/env bash
# Builds the node's image on the network's own, and prints its tag.
#
# Usage: deploy/build.sh BASE_IMAGE [flags of `docker build`]
set -euo pipefail

if [[ -z ${1:-} || $1 == -* ]]; then
    echo "error: name the network's own image, as in 'make image BASE=IMAGE'" >&2
    exit 1
fi
base=$1
shift
cd "$(dirname "$0")/.."

pinned() { sed -n "s/^$1 = //p" upstream.toml | tr -d '"'; }
commit=$(git describe --always --dirty --exclude '*' 2>/dev/null || echo unknown)
# The same commit can give another image, since its base and its packages move. With
# the time in the tag, no build replaces an earlier one.
tag=mlnode-poc:$(pinned version)-poc.$(pinned revision)-$commit-$(date -u +%Y%m%dT%H%M%S)

docker build --file deploy/Dockerfile --build-arg "BASE_IMAGE=$base" \
    --build-arg "POC_BUILD_COMMIT=$commit" --tag "$tag" "$@" . >&2
echo "$tag"
