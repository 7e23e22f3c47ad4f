"""Run the demo, the tests, an engine's tests, the linters, a benchmark or a release.

The first run makes `.venv` and installs the packages there. `--here` installs nothing and runs the
source tree in the current Python.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

from engines import engine_name, install_engine

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = sorted(path.parent for path in ROOT.glob("packages/*/pyproject.toml"))
DEPENDENCY_GROUPS = {
    "lint": "lint",
    "release": "release",
    **dict.fromkeys(("test", "engine", "bench"), "test"),
}


def install(group: str | None) -> Path:
    """Bring `.venv` up to date with the project files, and return its Python."""
    folder = ROOT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    declared = b"".join((path / "pyproject.toml").read_bytes() for path in [ROOT, *PACKAGES])
    stamp = folder / f"installed-{group or 'packages'}-{hashlib.sha256(declared).hexdigest()[:12]}"
    if not stamp.exists():
        print(
            f"Installing into {folder}. PyTorch is a few GB, so once this takes minutes.",
            flush=True,
        )
        pip = [str(python), "-m", "pip", "install"]
        editable = [f"--editable={package}" for package in PACKAGES]
        subprocess.run(
            [*pip, "--quiet", "pip>=25.1"], check=True
        )  # the first to know dependency groups
        subprocess.run(
            [*pip, *editable, *(["--group", group] if group else [])], check=True, cwd=ROOT
        )
        stamp.touch()
    return python


def python_arguments(task: str, rest: list[str]) -> list[str]:
    if task == "test":
        return [
            "-m",
            "pytest",
            "--numprocesses=auto",
            "--maxprocesses=8",
            "--dist=worksteal",
            *rest,
        ]
    if task == "engine":
        tests = f"packages/paged-decode-attn/tests/test_{engine_name(rest[0] if rest else '')}.py"
        return python_arguments("test", [tests, *rest[1:]])
    if task == "lint":
        return ["-m", "pre_commit", "run", "--all-files", *rest]
    if task in ("demo", "release"):
        return [f"tools/{task}.py", *rest]
    scripts = {
        path.stem.removeprefix("bench_"): path
        for path in sorted(ROOT.glob("packages/*/benchmarks/bench_*.py"))
    }
    if not rest or rest[0] not in scripts:
        raise SystemExit(f"name a benchmark: {', '.join(scripts)}")
    return [str(scripts[rest[0]]), *rest[1:]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--here", action="store_true", help="use this Python as it is")
    parser.add_argument("task", choices=["demo", "test", "engine", "lint", "bench", "release"])
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="passed on to the task")
    options = parser.parse_args()
    arguments = python_arguments(options.task, options.rest)
    python = Path(sys.executable) if options.here else install(DEPENDENCY_GROUPS.get(options.task))

    environment = dict(os.environ)
    if options.task == "engine" and not options.here:
        python = install_engine(python, options.rest[0])
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # each test imports the engine anew
    additions = {"PATH": [python.parent], "PYTHONPATH": [path / "src" for path in PACKAGES]}
    for name, folders in additions.items():
        environment[name] = os.pathsep.join(filter(None, [*map(str, folders), os.getenv(name)]))
    return subprocess.run([str(python), *arguments], cwd=ROOT, env=environment).returncode


if __name__ == "__main__":
    sys.exit(main())
