"""Programs written against a release must keep working. Only add to `public_signatures.txt`."""

import inspect
import pkgutil
from pathlib import Path

import pytest

import bf16_fused_decode
import mla_fp8_pack
import paged_decode_attn

pytestmark = pytest.mark.host
PACKAGES = [paged_decode_attn, bf16_fused_decode, mla_fp8_pack]
ADAPTERS = {
    "hf": ("enable", "disable"),
    "flash3": (
        "flash_attn_func",
        "flash_attn_with_kvcache",
        "flash_attn_varlen_func",
        "get_scheduler_metadata",
    ),
    "flash_mla": ("flash_mla_with_kvcache", "flash_mla_sparse_fwd", "get_mla_metadata"),
}


def plain(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def signatures():
    named = {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in PACKAGES
        for name in package.__all__
    }
    for module, names in ADAPTERS.items():
        home = getattr(paged_decode_attn, module)
        named.update({f"paged_decode_attn.{module}.{name}": getattr(home, name) for name in names})
    return [f"{name}{plain(value)}" for name, value in named.items() if callable(value)]


def test_signatures_are_the_recorded_ones():
    assert (
        signatures() == Path(__file__).with_name("public_signatures.txt").read_text().splitlines()
    )


@pytest.mark.parametrize("package", PACKAGES)
def test_top_level_shows_only_the_public_interface(package):
    homes = [
        getattr(value, "__module__", None) or value.__name__
        for value in (getattr(package, name) for name in package.__all__)
    ]
    shown = {module.name for module in pkgutil.iter_modules(package.__path__)}
    expected = {home.split(".")[1] for home in homes} - {"_paged", "_ops"}
    assert {name for name in shown if name[0] != "_"} == expected


@pytest.mark.parametrize("package", PACKAGES)
def test_references_have_the_ops_signatures(package):
    shared = set(package.__all__) & set(vars(package.reference))
    assert len(shared) >= 3
    for name in shared:
        assert plain(getattr(package.reference, name)) == plain(getattr(package, name))
