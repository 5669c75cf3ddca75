#!/bin/sh
# Install real services under .envs/services, where the tests and benchmarks look for them.
#
#     scripts/services.sh tests|peers
#
# What cannot be installed is named and left out: the tests that need it then skip, or fail in CI.
set -u
services="$(cd "$(dirname "$0")/.." && pwd)/.envs/services"

from_conda() {
    prefix=$1 && shift
    micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

from_npm() {
    prefix=$1 && shift
    npm install --silent --no-audit --no-fund --prefix "$prefix" "$@"
}

# Unpacked, not installed: that needs no root, and starts no server.
from_debian() {
    mkdir -p "$1" && (
        cd "$1" && shift && apt-get download -qq -o APT::Sandbox::User=root "$@" || exit
        for package in ./*.deb; do dpkg -x "$package" . && rm "$package" || exit; done
        ln -s usr/bin bin
    )
}

from_pypi() {
    prefix=$1 && shift
    "$services/../../.venv/bin/uv" pip install --quiet --prefix "$prefix" "$@"
}

install() {
    source=$1 prefix=$services/$2 && shift 2
    [ "$(cat "$prefix/built" 2>/dev/null)" = "$*" ] && return
    echo "installing $*" >&2
    rm -rf "$prefix"
    if "from_$source" "$prefix" "$@"; then
        echo "$*" >"$prefix/built"
    else
        echo "going on without $*" >&2
    fi
}

case "${1:-}" in
tests)
    install npm azurite azurite &
    install conda servers seaweedfs etcd kubernetes-server kubernetes-client docker-compose
    install conda helm kubernetes-helm
    install debian runtime containerd runc containernetworking-plugins
    command -v promtool >/dev/null || install debian promtool prometheus
    wait
    ;;
peers)
    install conda peers rclone rsync
    install pypi xprof-rs xprof-rs
    ;;
*)
    echo "usage: $0 tests|peers" >&2
    exit 2
    ;;
esac
