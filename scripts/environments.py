"""Build the Python environments that the tests, the demo and the benchmarks run real workers and viewers in.

    .venv/bin/python scripts/environments.py [NAME...]

Each goes in .envs/NAME and is built once. One that cannot be built here leaves the reason in .envs/NAME.missing,
and the tests that need it skip with that reason. With no NAME, it builds all that the tests need.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from uv import find_uv_bin

ENVS = Path(__file__).resolve().parents[1] / ".envs"
LLM_SERVERS = Path(__file__).resolve().with_name("llm_servers")

_OLD = "protobuf<3.21 numpy<1.19 werkzeug<2 setuptools"
ENVIRONMENTS = {
    "tf-newest": ("3.11", "tensorflow-cpu tensorboard tensorboard-plugin-profile"),
    "tf-2.15": ("3.11", "tensorflow-cpu==2.15.1 tensorboard_plugin_profile==2.15.1 setuptools==70.0.0"),
    "tf-2.3": ("3.8", f"tensorflow-cpu==2.3.1 tensorboard==2.3.0 tensorboard_plugin_profile==2.3.0 {_OLD}"),
    "tf-2.2": ("3.8", f"tensorflow-cpu==2.2.0 tensorboard==2.2.2 tensorboard_plugin_profile==2.2.0 {_OLD}"),
    "jax": ("3.11", "jax"),
    "torch": ("3.11", "torch==2.13.0 numpy transformers fastapi uvicorn"),
    # An LLM server's own packages are listed in llm_servers/NAME.txt.
    "vllm-0.36": ("3.11", "torch==2.13.0"),
    "vllm-0.28": ("3.11", "torch==2.13.0"),
    "sglang-1.0": ("3.11", "torch==2.13.0"),
    "hta": ("3.11", "holistictraceanalysis"),  # A second opinion on GPU traces, and a peer in the benchmarks.
    "python-3.10": ("3.10", "pip"),
    "viewer": ("3.11", "--editable .[viewer,cloud]"),  # profsync and TensorBoard, with no TensorFlow.
}
# These pin no release, so this Python will do where that one cannot be had.
ANY_PYTHON = {"tf-newest", "jax", "hta", "viewer"}
FOR_BENCHMARKS = {"vllm-0.28", "sglang-1.0"}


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


def install_llm_server(folder, requirements):
    """Install the makers' own wheel without its CUDA libraries, and the stand-ins that let it run on a CPU."""
    (site,) = folder.glob("lib/python*/site-packages")
    uv("pip", "install", "--python", folder, "--no-deps", "--requirements", requirements)
    if (site / "vllm").exists():
        with tempfile.TemporaryDirectory() as scratch:  # A build writes beside its source.
            kernels = shutil.copytree(LLM_SERVERS / "vllm_kernels", Path(scratch, "kernels"))
            uv("pip", "install", "--python", folder, "--no-deps", kernels)
        # From 0.36 it needs Triton on x86, whose CPU build is not on PyPI. Take the runner that it uses elsewhere.
        platform = site / "vllm/platforms/cpu.py"
        source = platform.read_text()
        source = source.replace("== CpuArchEnum.X86 and not HAS_TRITON:", "== CpuArchEnum.X86 and False:")
        source = source.replace("not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86", "not HAS_TRITON")
        platform.unlink()  # It is a link into uv's cache.
        platform.write_text(source)
    else:
        shutil.copy(LLM_SERVERS / "sgl_kernel.py", site)
        # PyPI's torchvision does not import beside a CPU build of PyTorch, and only its Python parts are needed.
        registrations = site / "torchvision/_meta_registrations.py"
        registrations.unlink()  # It is a link into uv's cache.
        registrations.touch()
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    run(folder / "bin/hf", "download", "distilbert/distilgpt2", *files, "--local-dir", ENVS / "distilgpt2")


def build(name):
    version, packages = ENVIRONMENTS[name]
    if sys.platform == "darwin" or os.uname().machine != "x86_64":
        packages = packages.replace("tensorflow-cpu", "tensorflow")  # The CPU build has that name there.
    folder = ENVS / name
    stamp, wanted = folder / "built", f"{version} {packages}\n"
    if "--editable" in packages:  # Its dependencies and entry points are read only when it is installed.
        wanted += (ENVS.parent / "pyproject.toml").read_text().partition("[dependency-groups]")[0]
    requirements = LLM_SERVERS / f"{name}.txt"
    if requirements.exists():
        wanted += requirements.read_text()
    if stamp.exists() and stamp.read_text() == wanted and (folder / "bin/python").exists():
        return
    print(f"building .envs/{name} (Python {version})", file=sys.stderr, flush=True)
    try:
        uv("venv", "--clear", "--python", find_python(version), folder)
    except CannotBuild:
        if name not in ANY_PYTHON:
            raise
        uv("venv", "--clear", "--python", sys.executable, folder)
    if "torch" in packages:
        # On Linux, PyPI's PyTorch brings gigabytes of CUDA. pip's settings can name a CPU build. uv does not read them.
        uv("pip", "install", "--python", folder, "pip")
        run(folder / "bin/python", "-m", "pip", "install", "--quiet", *packages.split())
    else:
        # Without bytecode, every import of TensorFlow takes twice as long.
        uv("pip", "install", "--compile-bytecode", "--python", folder, *packages.split())
    if requirements.exists():
        install_llm_server(folder, requirements)
    stamp.write_text(wanted)


def main(names):
    if unknown := set(names) - set(ENVIRONMENTS):
        sys.exit(f"unknown environment {', '.join(sorted(unknown))}: choose from {', '.join(ENVIRONMENTS)}")
    ENVS.mkdir(exist_ok=True)
    for name in names or [name for name in ENVIRONMENTS if name not in FOR_BENCHMARKS]:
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
