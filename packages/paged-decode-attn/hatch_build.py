"""Refuse to build without the shared helpers. Each package has its own copy, for its sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireRuntime(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if not any(Path(self.root).glob("src/*/_runtime/__init__.py")):
            raise RuntimeError(
                "src/*/_runtime is not a folder; expected a symlink to packages/_runtime. "
                "Clone with `git clone -c core.symlinks=true`, or copy that folder in its place"
            )
