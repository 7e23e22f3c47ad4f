import json

import pytest

pytestmark = pytest.mark.host
PACKAGES = ["bf16-fused-decode", "mla-fp8-pack", "paged-decode-attn"]
CHANGELOG = "# Changelog\n\n## Unreleased\n\n## 1.2.3\n\n- Old\n"


@pytest.fixture
def release(run, repository):
    for name in PACKAGES:
        project = repository / "packages" / name / "src" / name.replace("-", "_") / "__init__.py"
        lines = [
            '__version__ = "1.2.3"' if line.startswith("__version__ = ") else line
            for line in project.read_text().splitlines()
        ]
        project.write_text("\n".join(lines) + "\n")
        (repository / "packages" / name / "CHANGELOG.md").write_text(CHANGELOG)
    run("git", "commit", "--all", "--allow-empty", "-m", "Set the versions", cwd=repository)
    for name in PACKAGES:
        run("git", "tag", f"{name}-v1.2.3", cwd=repository)
    return lambda *words, check=True: run(
        "python",
        "tools/run.py",
        "--here",
        "release",
        "--offline",
        *words,
        cwd=repository,
        check=check,
    )


@pytest.fixture
def change(run, repository):
    def commit(path, text="# changed\n"):
        with (repository / "packages" / path).open("a") as file:
            file.write(text)
        run("git", "commit", "--all", "-m", f"Change {path}", cwd=repository)

    return commit


@pytest.fixture
def state(run, repository):
    return lambda: [
        run("git", *words, cwd=repository).stdout
        for words in (["show-ref"], ["status", "--short", "--ignored"])
    ]


def test_shows_what_changed_and_shared_helpers_count(release, change):
    change("mla-fp8-pack/README.md")
    assert ["unchanged" in line for line in release().stdout.splitlines()] == [True, False, True]
    cells = json.loads(release("--cells-since", "HEAD~1").stdout)
    assert {cell["package"] for cell in cells} == {"mla-fp8-pack"}
    assert cells[0]["cell"] == "12.8-2.10"
    change("_paged/order.py")
    cells = json.loads(release("--cells-since", "HEAD~1").stdout)
    assert {cell["package"] for cell in cells} == {"bf16-fused-decode", "paged-decode-attn"}
    change("_runtime/launch.py")
    cells = json.loads(release("--cells-since", "HEAD~1").stdout)
    assert {cell["package"] for cell in cells} == set(PACKAGES)


def test_releases_only_the_chosen_package(run, repository, release, change, state):
    change("_runtime/launch.py")
    before, shown = state(), release("mla-fp8-pack", "--bump", "minor", "--dry-run").stdout
    assert '+__version__ = "1.3.0"' in shown and "+- Change _runtime/launch.py" in shown
    assert state() == before
    changelog, notes = "mla-fp8-pack/CHANGELOG.md", "\n- New\n\n### Upgrade steps\n\n- Do so\n"
    noted = CHANGELOG.replace("Unreleased\n", f"Unreleased\n{notes}")
    (repository / "packages" / changelog).write_text(noted)
    change(changelog, "")
    release("mla-fp8-pack", "--bump", "minor")
    assert (
        run("git", "tag", "--points-at", "HEAD", cwd=repository).stdout == "mla-fp8-pack-v1.3.0\n"
    )
    kept = noted.replace("Unreleased\n", "Unreleased\n\n## 1.3.0\n")
    assert (repository / "packages" / changelog).read_text() == kept
    assert sorted(path.name for path in (repository / "dist").iterdir()) == [
        "mla_fp8_pack-1.3.0-py3-none-any.whl",
        "mla_fp8_pack-1.3.0.tar.gz",
    ]
    assert ["unchanged" in line for line in release().stdout.splitlines()] == [False, True, False]


def test_refusals_and_failures_change_nothing(repository, release, change, state):
    def assert_refused(cause, *names):
        before, result = state(), release(*names, check=False)
        assert (result.returncode != 0, state()) == (True, before)
        assert cause in result.stderr

    assert_refused("has not changed since", "mla-fp8-pack")
    assert_refused("unknown package", "mla")
    change("mla-fp8-pack/README.md")
    change(
        "_paged/kernels/append.py",
        "raise ImportError('broken')\n",
    )
    assert_refused("broken", "mla-fp8-pack", "paged-decode-attn")
    (repository / "notes.txt").touch()
    assert_refused("uncommitted", "mla-fp8-pack")


def test_a_slow_test_that_fails_stops_the_release(run, repository, release, change, state):
    (repository / ".ci").mkdir()
    (repository / ".ci/run").write_text('echo "CI got $*"; exit 1\n')
    run("git", "add", ".ci", cwd=repository)
    change("mla-fp8-pack/README.md")
    before = state()
    result = run("python", "tools/release.py", "mla-fp8-pack", cwd=repository, check=False)
    assert "CI got --slow" in result.stderr
    assert (result.returncode, state()) == (1, before)
