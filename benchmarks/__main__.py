"""Run all the benchmarks, or the named ones. Exits 1 if a target is missed or a benchmark cannot run."""

import argparse
import dataclasses
import importlib
import json
import sys
import traceback
from pathlib import Path

import pytest

from benchmarks import harness
from tests.support import environments


def available():
    folder = Path(__file__).parent
    files = {path.stem: path for path in folder.glob("[a-z]*.py")}
    packages = {path.parent.name: path for path in folder.glob("*/__init__.py")}
    return sorted(name for name, path in (files | packages).items() if "\ndef main(" in path.read_text())


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(available()))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows here")
    options = parser.parse_args()
    if unknown := set(options.names) - set(available()):
        parser.error(f"no benchmark is named {', '.join(sorted(unknown))}: choose from {', '.join(available())}")

    environments.isolate()
    environments.compile_source()
    sys.stdout.reconfigure(line_buffering=True)
    not_run = []
    for name in options.names or available():
        print(f"\n{name}")
        try:
            importlib.import_module(f"benchmarks.{name}").main()
        except (pytest.skip.Exception, pytest.fail.Exception) as lacking:
            print(f"cannot run: {lacking}")
            not_run.append(name)
        except Exception:
            traceback.print_exc()
            not_run.append(name)

    if options.json:
        options.json.parent.mkdir(parents=True, exist_ok=True)
        rows = [dataclasses.asdict(row) for row in harness.rows]
        options.json.write_text(json.dumps({"rows": rows, "not_run": not_run}, indent=2) + "\n")
    verdicts = [row.met for row in harness.rows]
    print(f"\n{verdicts.count(True)} targets met, {verdicts.count(False)} missed")
    if not_run:
        print(f"did not finish: {', '.join(not_run)}")
    return 1 if not_run or False in verdicts else 0


if __name__ == "__main__":
    sys.exit(main())
