import argparse
from pathlib import Path

from benchmarks import python_servers

parser = argparse.ArgumentParser(prog="python -m benchmarks.python_servers")
parser.add_argument("parts", nargs="+", choices=["idle", "pause", "soak", "record", "score"])
parser.add_argument("--folder", type=Path, default=Path("build/python-servers"), help="of the recordings")
parser.add_argument("--seed", type=int, default=100, help="of the first case; each next one takes the next")
parser.add_argument("--planted", type=int, default=python_servers.PLANTED, help="how many such cases")
parser.add_argument("--healthy", type=int, default=python_servers.HEALTHY, help="how many such cases")
options = parser.parse_args()

if "idle" in options.parts:
    python_servers.idle()
if {"pause", "soak", "record"} & {*options.parts}:
    with python_servers.serving() as server:
        if "pause" in options.parts:
            python_servers.pause(server)
        if "soak" in options.parts:
            python_servers.soak(server)
        if "record" in options.parts:
            python_servers.record(server, options.folder, options.seed, options.planted, options.healthy)
if "score" in options.parts:
    python_servers.score(options.folder)
