"""A pod with a script in kubectl's place, for the faults and sizes that a real one cannot give."""

import json
import os
import shlex

import profsync

# Scripts run in the tests' own shell, and a port is its own forward. A case in `before` comes first.
KUBECTL = """#!/bin/sh
for last; do :; done
case $1 in port-forward) echo "$1 $last";; *) echo "$1";; esac >>"$0.calls"
case "$*" in
  {before}
  "get pod/serving-0 "*) cat "$0.json";;
  get*) echo 'Error from server (NotFound): it was not found' >&2; exit 1;;
  exec*--stdin*) exit 1;;
  exec*) shift 4; exec "$@";;
  port-forward*) echo "Forwarding from 127.0.0.1:${{last#*:}} -> ${{last#*:}}"; exec sleep 100;;
esac
"""
# What the server's real command line says, in the place of /proc.
LOOKS = r"""*lacks*) {first}; echo /proc/7/status Name: server; printf '/proc/7/cmdline %s\n' {words}
  printf 'folder ext4 {free} 1 0 %s\nend .\n' "$last";;"""


class StandInPod:
    """`words` are the server's command line, if it has more than a port. Put `path` in PATH."""

    def __init__(self, folder, worker, words=None):
        self.worker, self.disk, self.kubectl = worker, folder / "disk", folder / "bin/kubectl"
        self.options = {"logdir": folder / "logs", "spool": folder / "spool", "worker_spool": str(self.disk)}
        self.free, self.words = 2**40, words
        self.path = f"{self.kubectl.parent}{os.pathsep}{os.environ['PATH']}"
        self.disk.mkdir()
        self.kubectl.parent.mkdir()

    def capture(self, pod="serving-0", *, port=None, first=":", before="", **options):
        self.write_kubectl(pod, port, first, before)
        return profsync.capture(pod=pod, **({"duration": 50} | self.options | options))

    def write_kubectl(self, pod="serving-0", port=None, first=":", before=""):
        """`port` is the one in the spec, and `first` runs before the look into the container."""
        args = self.words or [f"--port={port or self.worker.port}", "--rest_api_port=1"]
        server, words = {"name": "serving", "args": args}, shlex.join(self.words or [f"--port={self.worker.port}"])
        spec = {"kind": "Pod", "metadata": {"name": pod}, "spec": {"containers": [server]}}
        self.kubectl.with_suffix(".json").write_text(json.dumps(spec | {"status": {"phase": "Running"}}))
        self.kubectl.write_text(KUBECTL.format(before=before + LOOKS.format(first=first, free=self.free, words=words)))
        self.kubectl.chmod(0o755)

    def calls(self):
        return sorted(self.kubectl.with_suffix(".calls").read_text().splitlines())
