import torch

from kernel_testing import assert_close_to_float64
from kernel_testing.inputs.pretrained import smollm_activations
from paged_decode_attn import paged_decode_attention, reference


def test_smollm_layers(device):
    for layer in smollm_activations():
        cos, sin = layer["cos"], layer["sin"]
        for part in ("query", "key"):
            first, second = layer[part].chunk(2, -1)
            layer[part] = layer[part] * cos + torch.cat((-second, first), -1) * sin
        query, keys, values = (
            layer[part][0].transpose(0, 1).to(device) for part in ("query", "key", "value")
        )
        caches = [cache.unflatten(0, (9, 8)) for cache in (keys, values)]
        table, lengths = (
            torch.arange(9, device=device).expand(4, -1),
            torch.tensor([1, 2, 40, 72], device=device),
        )
        # Single tokens at four lengths, and the whole prompt at once.
        for arguments in (
            (query[lengths - 1], *caches, table, lengths),
            (query[None], *caches, table[:1], lengths[3:]),
        ):
            exact = reference.paged_decode_attention(arguments[0].double(), *arguments[1:])
            # Each weight is rounded to bf16, which moves the result by its share of |v|.
            sizes = reference.paged_decode_attention(
                arguments[0].double(), arguments[1], arguments[2].abs(), *arguments[3:]
            )
            assert_close_to_float64(
                paged_decode_attention(*arguments), exact, ulps=0.5, atol=2**-8 * sizes
            )
