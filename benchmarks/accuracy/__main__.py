"""Record and score chosen cases of the accuracy benchmark. Exits 1 if a target is missed."""

import argparse
import sys
from pathlib import Path

from benchmarks import accuracy, harness
from benchmarks.accuracy import cases, recording
from tests.support import environments


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("incidents", nargs="*", metavar="INCIDENT", help=f"only these: {', '.join(cases.INCIDENTS)}")
    parser.add_argument("--folder", type=Path, default=accuracy.FOLDER, help="where recordings are kept")
    seeds = f"tune rules from {cases.TUNING}; the figures come from {cases.SCORING}, the default"
    parser.add_argument("--first-seed", type=int, default=cases.SCORING, metavar="N", help=seeds)
    parser.add_argument("--count", type=int, metavar="N", help="seeds of each incident")
    parser.add_argument("--runtime", action="append", metavar="NAME", help="only cases in this one. Repeatable")
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--record-only", action="store_true", help="run no report, and so follow no advice")
    only.add_argument("--score-only", action="store_true", help="score what is in the folder, and start no worker")
    options = parser.parse_args()
    if unknown := set(options.incidents) - set(cases.INCIDENTS):
        parser.error(f"no incident is named {', '.join(sorted(unknown))}: choose from {', '.join(cases.INCIDENTS)}")
    chosen = cases.select(options.incidents or cases.INCIDENTS, options.first_seed, options.count)
    chosen = [case for case in chosen if not options.runtime or case.runtime in options.runtime]
    folder = options.folder.resolve()
    if options.score_only and not any(recording.is_recorded(folder / case.name / "capture") for case in chosen):
        parser.error(f"{folder} holds none of those cases: check --first-seed, or leave out --score-only")

    environments.isolate()
    sys.stdout.reconfigure(line_buffering=True)
    if not options.score_only:
        accuracy.record(folder, chosen)
    if not options.score_only and not options.record_only:
        accuracy.follow_advice(folder, chosen)
    if not options.record_only:
        accuracy.score(folder, chosen)
    return 1 if any(row.met is False for row in harness.rows) else 0


if __name__ == "__main__":
    sys.exit(main())
