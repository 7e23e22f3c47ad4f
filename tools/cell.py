"""Test the wheel of the package in this folder under one (CUDA, torch) pair.

It installs into the running Python, which should be a cell's own: `hatch run cell.12.8-2.10:test`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

KIT = Path(__file__).resolve().parent.parent / "packages" / "kernel-testing"


def python(*arguments: str) -> None:
    if subprocess.run([sys.executable, *arguments]).returncode:
        raise SystemExit(f"failed: python {' '.join(arguments)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cuda")
    parser.add_argument("torch")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="passed on to pytest")
    options = parser.parse_args()
    install = ("-m", "pip", "install", "--quiet")
    python(*install, f"torch=={options.torch}.*", "build", "pytest-xdist")
    with tempfile.TemporaryDirectory() as folder:
        for project in (Path.cwd(), KIT):
            python("-m", "build", "--wheel", "--outdir", folder, str(project))
        wheels = [str(wheel) for wheel in Path(folder).glob("*.whl")]
        # The version need not have changed since the last run.
        python(*install, "--force-reinstall", "--no-deps", *wheels)
        has_extra = "\ntransformers = " in Path("pyproject.toml").read_text()
        python(
            *install,
            *(
                f"{wheel}[transformers]" if has_extra and "kernel_testing" not in wheel else wheel
                for wheel in wheels
            ),
        )

    import torch

    found = f"CUDA {torch.version.cuda} and torch {'.'.join(torch.__version__.split('.')[:2])}"
    if found != f"CUDA {options.cuda} and torch {options.torch}":
        raise SystemExit(
            f"the cell has {found}; expected CUDA {options.cuda} and torch {options.torch}"
        )
    print(f"testing the installed wheel with {found}", flush=True)
    python(
        "-m",
        "pytest",
        "--override-ini=pythonpath=",
        "--numprocesses=auto",
        "--maxprocesses=8",
        *options.rest,
    )


if __name__ == "__main__":
    main()
