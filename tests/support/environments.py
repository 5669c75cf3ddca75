"""Where the real TensorFlows and programs are, and what a test does when one is missing."""

import compileall
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ENVS = ROOT / ".envs"

TENSORFLOWS = ("tf-2.2", "tf-2.3", "tf-2.15", "tf-newest")
GENERATIONS = (*TENSORFLOWS, "jax")

# Without these, cloud libraries look for credentials at a metadata address.
GUARDS = {"NO_GCE_CHECK": "true", "AWS_EC2_METADATA_DISABLED": "true"}

# An audit event: a test asks for something that `make setup` installs. The unit tier listens for it.
NEEDED = "tests.needed"


def isolate():
    """Make this process, and so all that it starts, deaf to the user's profsync settings and cloud accounts."""
    for name in list(os.environ):
        if name.startswith(("PROFSYNC_", "AWS_", "AZURE_", "GOOGLE_", "KUBERNETES_")):
            del os.environ[name]
    os.environ.update(GUARDS, KUBECONFIG=os.devnull)


def compile_source():
    """Do as an install does. Where PYTHONDONTWRITEBYTECODE is set, each process would otherwise compile all of it."""
    compileall.compile_dir(ROOT / "src", quiet=1)


def lacking(reason):
    """Skip the test on a user's machine. CI installs everything, so there it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def python(environment):
    """The interpreter of one of scripts/environments.py's environments, such as "tf-2.15"."""
    sys.audit(NEEDED, environment)
    if not (ENVS / environment / "built").exists():
        missing = ENVS / f"{environment}.missing"
        lacking(missing.read_text() if missing.exists() else f".envs/{environment} is not built: run make setup")
    return ENVS / environment / "bin" / "python"


def program(*names):
    """The path of the first of these programs that scripts/services.sh installed or that is on PATH."""
    sys.audit(NEEDED, names[0])
    installed = [ENVS.glob(f"services/*/{folder}") for folder in ("bin", "node_modules/.bin", "usr/lib/cni")]
    folders = [*itertools.chain(*installed), *os.get_exec_path()]
    for name in names:
        if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
            return Path(found)
    return lacking(f"{names[0]} is not installed: see docs/contribute/contributing.md")
