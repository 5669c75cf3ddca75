"""Build the Python environments that the tests, the demo and the benchmarks run real workers and viewers in.

    .venv/bin/python scripts/environments.py [NAME...]

Each goes in .envs/NAME and is built once. One that cannot be built here leaves the reason in .envs/NAME.missing,
and the tests that need it skip with that reason.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

ENVS = Path(__file__).resolve().parents[1] / ".envs"

_OLD = "protobuf<3.21 numpy<1.19 werkzeug<2 setuptools"
ENVIRONMENTS = {
    "tf-newest": ("3.11", "tensorflow-cpu tensorboard tensorboard-plugin-profile"),
    "tf-2.15": ("3.11", "tensorflow-cpu==2.15.1 tensorboard_plugin_profile==2.15.1 setuptools==70.0.0"),
    "tf-2.3": ("3.8", f"tensorflow-cpu==2.3.1 tensorboard==2.3.0 tensorboard_plugin_profile==2.3.0 {_OLD}"),
    "tf-2.2": ("3.8", f"tensorflow-cpu==2.2.0 tensorboard==2.2.2 tensorboard_plugin_profile==2.2.0 {_OLD}"),
    "jax": ("3.11", "jax"),
    "torch": ("3.11", "torch==2.13.0 numpy"),
    "hta": ("3.11", "holistictraceanalysis"),  # A second opinion on GPU traces, and a peer in the benchmarks.
    "python-3.10": ("3.10", "pip"),
    "viewer": ("3.11", "--editable .[viewer,cloud]"),  # profsync and TensorBoard, with no TensorFlow.
}
# These pin no release, so this Python will do where that one cannot be had.
ANY_PYTHON = {"tf-newest", "jax", "hta", "viewer"}
# On Linux, PyPI's PyTorch brings gigabytes of CUDA. pip's settings can name a CPU build, and uv does not read them.
WITH_PIP = {"torch"}


class CannotBuild(Exception):
    pass


def run(*command):
    done = subprocess.run(command, cwd=ENVS.parent, capture_output=True, text=True)
    if done.returncode:
        raise CannotBuild(" ".join(done.stderr.split()))


def uv(*args):
    run(find_uv_bin(), "--no-config", "--quiet", *args)


def find_python(version):
    """An interpreter on PATH or in pyenv, else the bare version, which uv finds or downloads."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    for candidate in [shutil.which(f"python{version}"), *pyenv.glob(f"versions/{version}.*/bin/python")]:
        # A pyenv shim is on PATH even when its version is not selected, and then fails.
        if candidate and subprocess.run([candidate, "-c", "import ssl"], capture_output=True).returncode == 0:
            return candidate
    return version


def build(name):
    version, packages = ENVIRONMENTS[name]
    if sys.platform == "darwin" or os.uname().machine != "x86_64":
        packages = packages.replace("tensorflow-cpu", "tensorflow")  # The CPU build has that name there.
    folder = ENVS / name
    stamp, wanted = folder / "built", f"{version} {packages}\n"
    if "--editable" in packages:  # Its dependencies and entry points are read only when it is installed.
        wanted += (ENVS.parent / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    if stamp.exists() and stamp.read_text() == wanted and (folder / "bin/python").exists():
        return
    print(f"building .envs/{name} (Python {version})", file=sys.stderr, flush=True)
    try:
        uv("venv", "--clear", "--python", find_python(version), folder)
    except CannotBuild:
        if name not in ANY_PYTHON:
            raise
        uv("venv", "--clear", "--python", sys.executable, folder)
    if name in WITH_PIP:
        uv("pip", "install", "--python", folder, "pip")
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", *packages.split())
    else:
        # Without bytecode, every import of TensorFlow takes twice as long.
        uv("pip", "install", "--compile-bytecode", "--python", folder, *packages.split())
    stamp.write_text(wanted)


def main(names):
    if unknown := set(names) - set(ENVIRONMENTS):
        sys.exit(f"unknown environment {', '.join(sorted(unknown))}: choose from {', '.join(ENVIRONMENTS)}")
    ENVS.mkdir(exist_ok=True)
    for name in names or ENVIRONMENTS:
        missing = ENVS / f"{name}.missing"
        try:
            build(name)
            missing.unlink(missing_ok=True)
        except CannotBuild as error:
            reason = f".envs/{name} cannot be built with Python {ENVIRONMENTS[name][0]}: {error}"
            missing.write_text(reason)
            if names:
                sys.exit(reason)
            print(f"{reason}\nThe tests that need it will skip.", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1:])
