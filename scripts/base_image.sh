#!/bin/sh
# Make localhost/python-base, a Debian with Python, for testing the Dockerfile where no image can be pulled.
# It needs root, buildah and mmdebstrap, and is kept outside the checkout, where tests/deploy looks for it.
set -eu
store="${XDG_CACHE_HOME:-$HOME/.cache}/profsync/images"
buildah() { command buildah --storage-driver vfs --root "$store" --runroot "$store.run" "$@"; }

buildah inspect --type image localhost/python-base >/dev/null 2>&1 && exit
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mmdebstrap --quiet --variant=apt --include=python3,python3-pip,python-is-python3,ca-certificates \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    bookworm "$scratch/root.tar"
container=$(buildah from scratch)
buildah add --quiet "$container" "$scratch/root.tar" /
buildah config --env PATH=/usr/local/bin:/usr/bin:/bin "$container"
buildah commit --quiet --rm "$container" localhost/python-base
