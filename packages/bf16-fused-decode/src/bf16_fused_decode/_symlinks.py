"""Imported first. Without symlinks, git checks a link to a shared folder out as a text file."""

from pathlib import Path

for _link in Path(__file__).parent.glob("_*"):
    if _link.is_file() and not _link.suffix:
        raise ImportError(
            f"{_link} is a file; expected a symlink to packages/{_link.name}. "
            "Clone with `git clone -c core.symlinks=true`, or copy that folder in its place"
        )
