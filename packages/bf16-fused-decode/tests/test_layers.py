"""Imports go down the package's layers."""

import ast
import importlib.util
from pathlib import Path

import pytest

import bf16_fused_decode

LAYERS = ["_hf", "_engine", "_any_model", "_model", "_compat", "_ops", "_paged", "_runtime"]
SOURCE = Path(bf16_fused_decode.__file__).parent


@pytest.mark.host
@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_and_those_below(layer):
    allowed = tuple(f"top.{name}" for name in LAYERS[LAYERS.index(layer) :])
    for path in (SOURCE / layer).rglob("*.py"):
        package = ".".join(["top", *path.relative_to(SOURCE).parent.parts])
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                assert not node.level or name.startswith(allowed), (path, name)
                assert layer != "_engine" or not name.startswith(("transformers", "top._compat"))
