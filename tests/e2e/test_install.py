"""profsync as users get it: installed outside the checkout, with no extras, and taking a capture."""

import shutil
import sys

import pytest
from uv import find_uv_bin

from tests.support import environments
from tests.support.environments import ROOT
from tests.support.processes import Sidecar, run


def uv(*args):
    return run([find_uv_bin(), "--no-config", *args])


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)  # By way of the source archive, so that it is known to be whole too.
    (path,) = folder.glob("*.whl")
    return path


def capture_with(venv, serving, folder):
    """Capture from a worker whose trace must be converted, so that every core dependency is used."""
    flags = ["--host", serving.address, "--duration", "500", *serving.private_spool().flags]
    result = run([venv / "bin/profsync", "capture", *flags, "--json"], cwd=folder).json
    run_folder = folder / "logs" / "plugins" / "profile" / result["run"]
    assert result["state"] == "succeeded"
    assert list(run_folder.glob("*.xplane.pb"))
    report = run([venv / "bin/profsync", "report", run_folder, "--html", "report.html", "--json"], cwd=folder).json
    assert report["hosts"][0]["requests"]["count"] > 5
    assert "feature_lookup" in (folder / "report.html").read_text()


def test_the_wheel_captures_and_serves_on_python_3_10(wheel, worker, starter, tmp_path):
    venv = tmp_path / "venv"
    uv("venv", "--python", environments.python("python-3.10"), venv)
    uv("pip", "install", "--python", venv, wheel)
    serving = worker("tf-2.2")

    capture_with(venv, serving, tmp_path)

    command = [venv / "bin/profsync"]
    sidecar = starter(Sidecar)(tmp_path / "spool", tmp_path / "logs", host=serving.address, profsync=command)
    reply = sidecar.http.post("/v1/captures?wait=true", json={"duration_ms": 500})
    assert reply.json()["state"] == "succeeded"
    assert "<html" in sidecar.http.get("/").text


def test_pip_installs_it_from_git_and_it_captures(worker, tmp_path):
    # A copy of the files that git does not ignore, so that this tests an uncommitted change too.
    clone, venv, git = tmp_path / "clone", tmp_path / "venv", environments.program("git")
    if not (ROOT / ".git").exists():
        environments.lacking("this is not a git checkout")
    listing = run([git, "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for args in (["init"], ["add", "."], ["commit", "--message=test"]):
        run([git, *author, *args], cwd=clone)
    run([sys.executable, "-m", "venv", venv])

    run([venv / "bin/pip", "install", "--no-compile", f"git+file://{clone}"], cwd=tmp_path)

    shutil.rmtree(clone)
    capture_with(venv, worker("tf-2.2"), tmp_path)


def test_it_installs_beside_tensorflow_2_15_without_changing_it_and_captures(wheel, worker, tmp_path):
    venv, tensorflow = tmp_path / "venv", environments.python("tf-2.15")
    pins = uv("pip", "freeze", "--python", tensorflow).stdout.split()
    uv("venv", "--python", tensorflow, venv)

    uv("pip", "install", "--python", venv, wheel, *pins)

    capture_with(venv, worker("tf-2.2"), tmp_path)
    # In one process too, where protobuf refuses two definitions of a message.
    script = (
        "import sys, tensorflow, numpy, google.protobuf, profsync; "
        "print(google.protobuf.__version__[0], numpy.__version__[0], profsync.report(sys.argv[1]).hosts[0].events > 0)"
    )
    (xplane,) = tmp_path.glob("logs/**/*.xplane.pb")
    assert run([venv / "bin/python", "-c", script, xplane], cwd=tmp_path).stdout.split() == ["4", "1", "True"]
