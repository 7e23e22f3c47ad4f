"""Refuse to build without the shared folders. Each package has its own copy, for its sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireSharedFolders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for name in ("_runtime", "_paged"):
            if not any(Path(self.root).glob(f"src/*/{name}/__init__.py")):
                raise RuntimeError(
                    f"src/*/{name} is not a folder; expected a symlink to packages/{name}. "
                    "Clone with `git clone -c core.symlinks=true`, or copy that folder in its place"
                )
