"""Show which packages changed since their own tag, or release the named ones. It never uploads.

A release is made in a temporary clone and reaches this repository only once every step has passed.
"""

import argparse
import importlib.util
import json
import re
import shutil
import site
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
UNRELEASED = "## Unreleased"
PARTS = ("major", "minor", "patch")
VERSION = re.compile(r'^__version__ = "(\d+\.\d+\.\d+)"$', re.MULTILINE)
WHEEL_CHECK = """
import importlib, importlib.metadata, pathlib, sys
name, version = sys.argv[1:]
package = importlib.import_module(name.replace("-", "_"))
folder = pathlib.Path(package.__file__).parent
assert folder.is_relative_to(sys.prefix), f"{folder} is not the wheel's"
assert importlib.metadata.version(name) == version and (folder / "py.typed").exists()
for module in sorted(folder.glob("**/*kernels/*.py")):
    importlib.import_module(".".join(module.with_suffix("").relative_to(folder.parent).parts))
"""


class Package(NamedTuple):
    name: str
    version: str
    tag: str | None  # its latest
    changes: list[str]  # commit subjects since then


def run(*command: str | Path, cwd: Path = ROOT) -> str:
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if finished.returncode:
        words = " ".join(str(word) for word in command[:4])
        raise SystemExit(f"`{words}` failed:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}")
    return finished.stdout.strip()


def package_names() -> list[str]:
    """The released packages: those that link the shared helpers."""
    return sorted(link.parents[2].name for link in ROOT.glob("packages/*/src/*/_runtime"))


def changes_since(reference: str | None, name: str, *more_paths: str) -> list[str]:
    span = f"{reference}..HEAD" if reference else "HEAD"
    links = (path for path in ROOT.glob(f"packages/{name}/src/*/*") if path.is_symlink())
    paths = (f"packages/{name}", *(str(link.resolve()) for link in links), *more_paths)
    return run("git", "log", "--reverse", "--format=%s", span, "--", *paths).splitlines()


def version_file(root: Path, name: str) -> Path:
    return root / "packages" / name / "src" / name.replace("-", "_") / "__init__.py"


def describe(name: str) -> Package:
    version = VERSION.search(version_file(ROOT, name).read_text())
    if version is None:
        raise SystemExit(f'{name} has no line `__version__ = "X.Y.Z"` in its __init__.py')
    tags = run(
        "git", "tag", "--merged", "HEAD", "--sort=-version:refname", "--list", f"{name}-v*"
    ).split()
    tag = tags[0] if tags else None
    return Package(name, version[1], tag, changes_since(tag, name))


def next_version(package: Package, part: str) -> str:
    """A package that was never released keeps the version that it declares."""
    if package.tag is None:
        return package.version
    numbers, place = [int(number) for number in package.version.split(".")], PARTS.index(part)
    return ".".join(map(str, [*numbers[:place], numbers[place] + 1, 0, 0][:3]))


def record(clone: Path, package: Package, version: str) -> None:
    source = version_file(clone, package.name)
    source.write_text(VERSION.sub(f'__version__ = "{version}"', source.read_text(), count=1))
    changelog = clone / "packages" / package.name / "CHANGELOG.md"
    title, _, sections = changelog.read_text().partition(f"\n{UNRELEASED}\n")
    notes, heading, older = sections.partition("\n## ")
    subjects = package.changes if package.tag else ["First release"]
    entries = notes.strip() or "\n".join(f"- {subject}" for subject in subjects)
    changelog.write_text(f"{title}\n{UNRELEASED}\n\n## {version}\n\n{entries}\n{heading}{older}")


def build_and_check(clone: Path, name: str, version: str, offline: bool) -> None:
    isolation = ["--no-isolation"] if offline else []
    run(
        sys.executable,
        "-m",
        "build",
        *isolation,
        "--outdir",
        clone / "dist",
        clone / "packages" / name,
    )
    (wheel,) = (clone / "dist").glob(f"{name.replace('-', '_')}-{version}-*.whl")
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        python = Path(folder) / "bin" / "python"
        run(
            sys.executable,
            "-m",
            "pip",
            "--python",
            python,
            "install",
            *(["--no-deps"] if offline else []),
            wheel,
        )
        if offline:
            (own_site,) = Path(folder).glob("lib/*/site-packages")
            (own_site / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        run(python, "-I", "-c", WHEEL_CHECK, name, version, cwd=Path(folder))


def release(packages: list[Package], part: str, dry_run: bool, offline: bool) -> None:
    if importlib.util.find_spec("build") is None:
        raise SystemExit(
            "this Python lacks `build`; use `python tools/run.py release`, which has it"
        )
    if dirty := run("git", "status", "--porcelain"):
        raise SystemExit(f"the tree has uncommitted changes:\n{dirty}")
    versions = {package.name: next_version(package, part) for package in packages}
    tags = [f"{name}-v{version}" for name, version in versions.items()]
    for package, tag in zip(packages, tags, strict=True):
        if not package.changes:
            raise SystemExit(f"{package.name} has not changed since {package.tag}")
        if run("git", "tag", "--list", tag):
            raise SystemExit(f"the tag {tag} exists already")
        if (
            f"\n{UNRELEASED}\n"
            not in (ROOT / "packages" / package.name / "CHANGELOG.md").read_text()
        ):
            raise SystemExit(f"{package.name}'s changelog has no line `{UNRELEASED}`")
    if not offline:
        print("running CI with its slow tests, which takes an hour or more", flush=True)
        run("bash", ".ci/run", "--slow")
    name, email = run("git", "var", "GIT_COMMITTER_IDENT").split(">")[0].split(" <")

    with tempfile.TemporaryDirectory() as folder:
        clone = Path(folder) / "clone"
        run(
            "git",
            "clone",
            "--quiet",
            "-c",
            f"user.name={name}",
            "-c",
            f"user.email={email}",
            ROOT,
            clone,
        )
        for package in packages:
            print(f"building and checking {package.name} {versions[package.name]}", flush=True)
            record(clone, package, versions[package.name])
            build_and_check(clone, package.name, versions[package.name], offline)
        run("git", "commit", "--all", "--message", f"Release {', '.join(tags)}", cwd=clone)
        if dry_run:
            print(
                run("git", "show", "--format=%s", "--unified=0", cwd=clone),
                "\n\ndry run: nothing was changed",
            )
            return
        for tag in tags:
            run("git", "tag", "--annotate", "--message", tag, tag, cwd=clone)
        run("git", "fetch", "--quiet", "--no-tags", clone, "HEAD")
        run("git", "merge", "--quiet", "--ff-only", "FETCH_HEAD")
        run(
            "git",
            "fetch",
            "--quiet",
            "--atomic",
            "--no-tags",
            clone,
            *(f"refs/tags/{t}:refs/tags/{t}" for t in tags),
        )
        shutil.copytree(clone / "dist", ROOT / "dist", dirs_exist_ok=True)
    print(
        "built into dist/ and tagged. To publish, push each tag:\n"
        + "\n".join(f"  git push origin HEAD {tag}" for tag in tags)
    )


def cells_to_test(reference: str | None) -> list[dict[str, str]]:
    """Each cell of each package that the commits since `reference` may affect."""
    cells = []
    for name in package_names():
        if changes_since(reference, name, "packages/kernel-testing", "tools/cell.py"):
            project = (ROOT / "packages" / name / "pyproject.toml").read_text()
            pairs = re.findall(r'cuda = \["(.+)"\]\ntorch = \["(.+)"\]', project)
            cells += [{"package": name, "cell": f"{cuda}-{torch}"} for cuda, torch in pairs]
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", metavar="PACKAGE", help=" or ".join(package_names()))
    parser.add_argument("--bump", choices=PARTS, default="patch")
    parser.add_argument("--dry-run", action="store_true", help="do every step, and keep nothing")
    parser.add_argument(
        "--offline",
        action="store_true",
        help="borrow hatchling, torch and Triton from this Python, and leave out CI, which installs",
    )
    parser.add_argument(
        "--cells-since", metavar="COMMIT", help="print the cells to test as JSON; '' means all"
    )
    options = parser.parse_args()
    if unknown := set(options.packages) - set(package_names()):
        parser.error(
            f"unknown package {', '.join(sorted(unknown))}; expected {', '.join(package_names())}"
        )
    if options.cells_since is not None:
        print(json.dumps(cells_to_test(options.cells_since or None)))
    elif options.packages:
        release(
            [describe(name) for name in dict.fromkeys(options.packages)],
            options.bump,
            options.dry_run,
            options.offline,
        )
    else:
        for package in map(describe, package_names()):
            state = (
                f"changed in {len(package.changes)} commit(s)" if package.changes else "unchanged"
            )
            print(
                f"{package.name} {package.version}: "
                + (f"{state} since {package.tag}" if package.tag else "never released")
            )


if __name__ == "__main__":
    main()
