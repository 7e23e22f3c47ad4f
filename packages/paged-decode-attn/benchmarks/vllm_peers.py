"""FlashAttention-3 and FlashMLA, from the two libraries that vLLM's wheel holds.

They use torch's stable ABI, so they load without vLLM. Each plans outside the timing.
"""

import functools
from pathlib import Path
from typing import Any

import torch

from kernel_testing.bench import Contender
from kernel_testing.inputs.paged import PagedInputs

WHEEL = "0.35.0"  # whose argument lists these calls follow
_SPLITS = (0, 1, 4, 8, 32, 64)  # 0 is its own choice


def load(folder: Path) -> None:
    for name in ("_vllm_fa3_C", "_flashmla_C"):
        found = sorted(folder.rglob(f"{name}.abi3.so"))
        if not found:
            raise SystemExit(
                f"{folder} has no {name}.abi3.so; expected vLLM {WHEEL}'s wheel, unpacked"
            )
        torch.ops.load_library(found[0])


def _by_name(op: Any, **arguments: Any) -> Any:
    """A call of `op`, with None for each argument that is not named."""
    names = [parameter.name for parameter in op.default._schema.arguments]  # noqa: SLF001
    return functools.partial(op, *map(arguments.get, names))


def _flash_attention_3(inputs: PagedInputs, splits: int) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    tokens = query.shape[1] if query.dim() == 4 else 1
    dtype = torch.bfloat16 if query.itemsize == 1 else None
    out = query.new_empty(*query.shape[:-1], values.shape[3], dtype=dtype)
    flat, latent = query.flatten(0, -3), None
    if keys.shape[3] > values.shape[3] >= 256:  # MLA: the latent part of the query meets the values
        latent, flat = flat.tensor_split([values.shape[3]], -1)
        keys = keys[..., values.shape[3] :]
    bounds = inputs.options.get("cu_seqlens_q")
    if bounds is None:
        bounds = torch.arange(len(lengths) + 1, device="cuda").int() * tokens
    tokens = int(bounds.diff().max())
    shared = {
        "seqused_k": lengths,
        "cu_seqlens_q": bounds,
        "max_seqlen_q": tokens,
        "max_seqlen_k": int(lengths.max()),
        "is_causal": tokens > 1,  # the same for one token, and quicker
        "window_size_left": -1,
        "window_size_right": -1,
        "num_splits": splits,
        "pack_gqa": True,
        "sm_margin": 0,
    }
    ops = torch.ops._vllm_fa3_C  # noqa: SLF001
    plan = _by_name(
        ops.get_scheduler_metadata, **shared, batch_size=len(lengths), qkv_dtype=query.dtype,
        num_heads=query.shape[-2], num_heads_k=keys.shape[2], page_size=keys.shape[1],
        headdim=keys.shape[3], headdim_v=values.shape[3], max_seqlen_k_new=0, has_softcap=False,
    )()  # fmt: skip
    attend = _by_name(
        ops.fwd, **shared, q=flat, q_v=latent, k=keys, v=values, page_table=table,
        out=out.flatten(0, -3), softmax_scale=query.shape[-1] ** -0.5, softcap=0.0,
        scheduler_metadata=plan, is_rotary_interleaved=True, cp_world_size=1, cp_rank=0,
    )  # fmt: skip
    return lambda: (attend(), out)[1]


FLASH_ATTENTION_3: list[Contender] = [
    functools.partial(_flash_attention_3, splits=n) for n in _SPLITS
]
unsplit_flash_attention_3 = functools.partial(_flash_attention_3, splits=1)


def _planned(op: Any, out: torch.Tensor, **arguments: Any) -> Any:
    """FlashMLA's first call returns its plan."""
    *_, schedule, splits = _by_name(op, **arguments)()
    attend = _by_name(op, **arguments, tile_scheduler_metadata=schedule, num_splits=splits)
    return lambda: (attend(), out)[1]


def flash_mla(inputs: PagedInputs) -> Any:
    query, keys, values, table, lengths = inputs.tensors
    out = query.new_empty(*query.shape[:-1], values.shape[3])
    return _planned(
        torch.ops._flashmla_C.dense_decode_fwd, out,  # noqa: SLF001
        q=query.view(len(query), -1, *query.shape[-2:]), kcache=keys, head_size_v=values.shape[3],
        seqlens_k=lengths, block_table=table, softmax_scale=query.shape[-1] ** -0.5, is_causal=True,
        out_=out.view(len(out), 1, -1, out.shape[-1]),
    )  # fmt: skip


def flash_mla_sparse(inputs: PagedInputs) -> Any:
    """The table holds slots, of a tiled cache."""
    query, cache, _, slots, _ = inputs.tensors
    out = query.new_empty(*query.shape[:-1], 512)
    return _planned(
        torch.ops._flashmla_C.sparse_decode_fwd, out,  # noqa: SLF001
        q=query[:, None], kv=cache, indices=slots[:, None], d_v=512,
        sm_scale=query.shape[-1] ** -0.5, out_=out[:, None],
    )  # fmt: skip
