"""FlashInfer's two decode back ends, if it is installed. Each plans outside the timing."""

import functools
from typing import Any

import torch

from kernel_testing.bench import Contender
from kernel_testing.inputs.paged import PagedInputs

try:
    import flashinfer
except ImportError:
    flashinfer = None


@functools.cache
def workspace(_: str) -> torch.Tensor:
    return torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def fa2(inputs: PagedInputs) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    _, page_size, kv_heads, head_dim = keys.shape
    pages = (lengths + page_size - 1) // page_size
    indptr = torch.nn.functional.pad(pages.cumsum(0), (1, 0)).int()
    ids = table[torch.arange(table.shape[1], device="cuda") < pages[:, None]]
    wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
        workspace("fa2"), use_tensor_cores=True, backend="fa2"
    )
    wrapper.plan(
        indptr, ids, (lengths - 1) % page_size + 1, query.shape[1], kv_heads, head_dim, page_size,
        q_data_type=query.dtype, kv_data_type=keys.dtype,
    )  # fmt: skip
    return functools.partial(wrapper.run, query, (keys, values), out=torch.empty_like(query))


def xqa(inputs: PagedInputs) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    return functools.partial(
        flashinfer.decode.xqa_batch_decode_with_kv_cache,
        query, (keys, values), workspace("xqa"), table, lengths.view(torch.uint32),
        table.shape[1] * keys.shape[1], bmm1_scale=query.shape[-1] ** -0.5, out=torch.empty_like(query),
    )  # fmt: skip


PEERS: dict[str, Contender] = {"fa2": fa2, "xqa": xqa} if flashinfer else {}
