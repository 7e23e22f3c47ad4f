import pytest
import torch

from kernel_testing import Guarded, assert_close_to_float64
from kernel_testing.inputs.paged import assert_attention_close
from paged_decode_attn import paged_decode_attention, reference


def _check(inputs, **options):
    options = {**inputs.options, **options}
    query, *rest = inputs.tensors
    exact, exact_lse = reference.paged_decode_attention(
        query.double(), *rest, return_lse=True, **options
    )
    dtype = torch.bfloat16 if query.itemsize == 1 else query.dtype
    guarded = Guarded(exact.shape, dtype, query.device, row_gap=16)
    out, lse = paged_decode_attention(query, *rest, out=guarded.tensor, return_lse=True, **options)
    guarded.assert_intact()
    assert_attention_close(out, exact, float(torch.as_tensor(options.get("v_scale", 1.0)).max()))
    assert_close_to_float64(lse, exact_lse, ulps=16, atol=2e-5)
    return out, lse


@pytest.fixture(scope="session")
def check():
    """Run the kernel into a guarded output, and compare its output and LSE with float64."""
    return _check


@pytest.fixture(scope="session")
def needs_family(device):
    def skip_unless_it_runs(name):
        on_hopper = device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
        if name not in (None, "split", "prompt") and not on_hopper:
            pytest.skip("the interpreter does not run Gluon, and other cards lack its instructions")

    return skip_unless_it_runs
