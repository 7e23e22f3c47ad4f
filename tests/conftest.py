import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def run():
    """Run a command as a user would: with no interpreter, and no source tree on the path."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name not in ("TRITON_INTERPRET", "PYTHONPATH")
    }

    def run_command(*command, cwd=ROOT, check=True, **variables):
        words = [sys.executable if word == "python" else str(word) for word in command]
        finished = subprocess.run(
            words, cwd=cwd, env={**environment, **variables}, capture_output=True, text=True
        )
        assert not check or finished.returncode == 0, finished.stdout + finished.stderr
        return finished

    return run_command


@pytest.fixture
def repository(run, tmp_path):
    """The working tree as a new git repository with one commit."""
    pytest.importorskip("hatchling")
    folder = tmp_path / "repository"
    shutil.copytree(
        ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "dist")
    )
    shutil.copy(ROOT / ".gitignore", folder)
    for command in (
        "init",
        "config user.name tests",
        "config user.email tests@example.com",
        "add --all",
        "commit -m Start",
    ):
        run("git", *command.split(), cwd=folder)
    return folder
