"""Imported first. Without symlinks, git checks a link to a shared folder out as a text file."""

from pathlib import Path

if (_link := Path(__file__).with_name("_runtime")).is_file():
    raise ImportError(
        f"{_link} is a file; expected a symlink to packages/_runtime. "
        "Clone with `git clone -c core.symlinks=true`, or copy that folder in its place"
    )
