"""Environments in which the real vLLM and SGLang run on a CPU, for their tests.

Each lies inside `.venv` and sees its packages, so that torch is installed once.
"""

import re
import subprocess
import venv
from pathlib import Path

# What an engine asks for but needs only on a GPU, or for images, sound or a server.
_LEFT_OUT = re.compile(
    r"torch|triton|cuda|nvidia|nvtx|nvshmem|pynv|flashinfer|tilelang|quack|humming|tokenspeed|sgl|"
    r"fastsafetensors|instanttensor|opencv|opentelemetry|datasets|modelscope|timm|decord|av\b|"
    r"grpcio|py-spy|outlines=|kernels\b|tml-|numba|anthropic|model-hosting",
    re.IGNORECASE,
)
_ALSO = {"sglang": ["dill"]}  # imported, but brought only by a package that is left out
_REQUIREMENTS = "import importlib.metadata as m, sys; print(*m.requires(sys.argv[1]), sep='\\n')"
_SITE = "import sysconfig; print(sysconfig.get_path('purelib'))"


def _output(python: Path, *arguments: str) -> str:
    return subprocess.check_output([python, "-c", *arguments], text=True).strip()


def engine_name(requirement: str) -> str:
    name = re.split(r"\W", requirement)[0]
    if name not in ("vllm", "sglang"):
        raise SystemExit("name an engine: vllm or sglang, with or without a version")
    return name


def install_engine(shared_python: Path, requirement: str) -> Path:
    """The Python of an environment with `requirement`, such as "vllm" or "vllm==0.26.0"."""
    name = engine_name(requirement)
    folder = shared_python.parent.parent / "engines" / re.sub(r"[^\w.]+", "-", requirement)
    python, stamp = folder / "bin/python", folder / "installed"
    if not stamp.exists():
        print(f"Installing {requirement} into {folder}.", flush=True)
        venv.create(folder, clear=True, symlinks=True)
        shared = f"import site; site.addsitedir({_output(shared_python, _SITE)!r})\n"
        Path(_output(python, _SITE), "shared.pth").write_text(shared)
        pip = [
            str(python),
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-compile",
            "--no-warn-conflicts",
        ]
        subprocess.run([*pip, "--no-deps", requirement], check=True)
        wanted = _output(python, _REQUIREMENTS, name).splitlines()
        needed = [line for line in wanted if not _LEFT_OUT.match(line) and "extra ==" not in line]
        subprocess.run([*pip, *needed, *_ALSO.get(name, [])], check=True)
        stamp.touch()
    return python
