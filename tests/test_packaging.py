"""Each package installs alone, in every way, and runs outside the checkout."""

import re

import pytest

pytestmark = pytest.mark.host
CALLS = {
    "paged-decode-attn": "package.merge_states(x[None], torch.zeros(1, 1, 1))[0]",
    "bf16-fused-decode": "package.rmsnorm(x, x[0, 0], 0.0)",
    "mla-fp8-pack": "package.pack_query(x, x)",
}
USE = """
import sys
sys.modules.update(dict.fromkeys({absent}))
import torch, {module} as package
x = torch.ones(1, 1, 8).bfloat16()
assert ({call}.float() == 1).all() and package.__file__.startswith({target!r})
assert package.__version__ == {version!r}
"""


@pytest.mark.parametrize("name", CALLS)
def test_installs_alone(run, repository, tmp_path, name):
    folder, module = repository / "packages" / name, name.replace("-", "_")
    run("python", "-m", "build", "--no-isolation", "--outdir", tmp_path, folder)
    sources = {
        "path": folder,
        "wheel": next(tmp_path.glob("*.whl")),
        "sdist": next(tmp_path.glob("*.tar.gz")),
        "git": f"git+file://{repository}#subdirectory=packages/{name}",
    }
    contents = {}
    for kind, source in sources.items():
        target = tmp_path / kind
        run(
            "python",
            "-m",
            "pip",
            "install",
            "--no-deps",
            "--no-build-isolation",
            "--no-compile",
            "--no-cache-dir",
            "--target",
            target,
            source,
        )
        files = [
            path
            for path in (target / module).rglob("*")
            if path.is_file() and not path.is_symlink()
        ]
        contents[kind] = {
            str(path.relative_to(target / module)): path.read_bytes() for path in files
        }
    assert all(files == contents["wheel"] for files in contents.values())
    assert {"py.typed", "_runtime/launch.py"} <= set(contents["wheel"])
    assert ("_paged/kernels/order.py" in contents["wheel"]) == (name != "mla-fp8-pack")
    metadata = next((tmp_path / "wheel").glob("*.dist-info/METADATA")).read_text()
    assert re.findall(r"Requires-Dist: (\w+)(?!.*extra)", metadata) == ["torch", "triton"]

    others = [other.replace("-", "_") for other in CALLS if other != name]
    absent = [*others, "kernel_testing", "transformers", "triton"]
    (version,) = re.findall(r"^Version: (.+)", metadata, re.MULTILINE)
    script = USE.format(
        absent=absent,
        module=module,
        call=CALLS[name],
        target=str(tmp_path / "wheel"),
        version=version,
    )
    if name == "paged-decode-attn":
        found = "import paged_decode_attn as package; assert package.is_available()"
        run("python", "-c", found, cwd=tmp_path, PYTHONPATH=str(tmp_path / "wheel"))
        script += "assert not package.is_available() and 'triton' in str(package.load_error())"
    run("python", "-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "wheel"))


@pytest.mark.parametrize("name", CALLS)
def test_clone_without_symlinks_is_refused_with_a_remedy(run, repository, tmp_path, name):
    clone = tmp_path / "clone"
    run("git", "clone", "-c", "core.symlinks=false", repository, clone)
    build = ("python", "-m", "build", "--wheel", "--no-isolation", clone / "packages" / name)
    refused = run(*build, check=False)
    assert refused.returncode != 0
    assert "core.symlinks=true" in refused.stdout + refused.stderr
    assert not list(clone.rglob("*.whl"))
    source, module = clone / "packages" / name / "src", name.replace("-", "_")
    imported = run("python", "-c", f"import {module}", cwd=source, check=False)
    assert "core.symlinks=true" in imported.stderr.splitlines()[-1]
