"""The manual's examples run, its links lead somewhere, and its figures are the recorded ones."""

import importlib
import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
PAGES = sorted(
    [
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("packages/*/*.md"),
        *ROOT.glob("packages/*/docs/*.md"),
    ]
)
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if EXAMPLE.search(page.read_text())], ids=name_of
)
def test_examples_run(page, device):
    """A page's examples share their names. Without a GPU they run the references, as on a laptop."""
    from kernel_testing import stand_in_card

    for package in ("bf16_fused_decode", "mla_fp8_pack", "paged_decode_attn"):
        importlib.import_module(package)  # or it would miss the stand-in, and run the interpreter
    if "from_pretrained" in page.read_text():
        from kernel_testing.inputs.pretrained import load_smollm

        load_smollm()  # skips where the model cannot be had
    names = {}
    with stand_in_card(None), torch.no_grad():
        for example in EXAMPLE.findall(page.read_text()):
            assert re.search(r"^assert|\.assert_close\(", example, re.MULTILINE), (
                "it checks nothing"
            )
            exec(compile(example, name_of(page), "exec"), names)


@pytest.mark.host
@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", EXAMPLE.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.host
def test_figures_are_the_recorded_ones(run):
    assert run("python", "tools/figures.py", "--check").stdout == ""


def test_demo(run):
    output = run("python", "tools/run.py", "--here", "demo").stdout
    assert not re.search(r" 0(\.0)? .B/s", output)
    assert ("references ran" in output) != torch.cuda.is_available()
    assert all(
        op in output for op in ("paged_decode_attention", "rmsnorm", "mla_kv_pack_quantize_fp8")
    )
