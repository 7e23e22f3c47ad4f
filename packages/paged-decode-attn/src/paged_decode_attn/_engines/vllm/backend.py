"""Decoder attention for vLLM. Its flags refuse at start-up whatever they do not claim here."""

import functools
from typing import Any, ClassVar

import torch
from torch.utils.weak import WeakTensorKeyDictionary
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionType

from ..._paged.append import append_kv
from ..._paged.attention import paged_decode_attention
from ..._paged.checks import LONGEST_ROW, has_head_sizes
from ..._paged.merge import merge_states
from ..._runtime.formats import NVFP4_BLOCK
from ..steps import Step, WarmUp, gains_from_fp8_queries
from . import nvfp4
from .compat import (
    FLAT_CACHE_DTYPES,
    FP8_DTYPES,
    decoded_tokens,
    finds_prefixes,
    merge_across_ranks,
)
from .metadata import Builder, Metadata
from .support import require_served

Tensor = torch.Tensor


class PagedBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*FLAT_CACHE_DTYPES, "nvfp4"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedImpl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        """Newer versions choose this themselves, as they do the order."""
        if cache_dtype_str == "nvfp4":
            return num_blocks, 1, block_size, nvfp4.token_bytes(num_kv_heads, head_size, head_size)
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    customize_spec = staticmethod(nvfp4.with_own_pages)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend

        return TritonAttentionBackend.get_kv_cache_stride_order(include_num_layers_dimension)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return has_head_sizes(head_size, head_size)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    supports_head_size_v = staticmethod(has_head_sizes)
    supports_sink = supports_sliding_window = supports_batch_invariance = staticmethod(lambda: True)
    supports_non_causal = supports_per_head_quant_scales = staticmethod(lambda: True)


class PagedImpl(AttentionImpl):
    can_return_lse_for_decode = supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        if self.dcp_world_size > 1 and (sliding_window or alibi_slopes is not None):
            raise ValueError("paged_decode_attn has no window or ALiBi with context parallelism")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads, self.kv_cache_dtype, self.attn_type = (
            num_kv_heads,
            kv_cache_dtype,
            attn_type,
        )
        self.kv_sharing_target_layer_name, self.sinks = kv_sharing_target_layer_name, sinks
        self.logits_soft_cap, self._window = logits_soft_cap, sliding_window
        self.alibi_slopes = None
        if alibi_slopes is not None:  # layers are built with the model's device as the default
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        config, self._invariant = get_current_vllm_config(), envs.VLLM_BATCH_INVARIANT
        partial_block = kv_cache_dtype == "nvfp4" and head_size % NVFP4_BLOCK
        require_served(config, attn_type, **{f"NVFP4 and heads of {head_size}": partial_block})
        # Across ranks, a query also meets the new keys, which have 16 bits.
        self.supports_quant_query_input = (
            FP8_DTYPES.get(kv_cache_dtype) == torch.float8_e4m3fn
            and self.dcp_world_size == 1
            and gains_from_fp8_queries(torch.empty(0).device, head_size, self._invariant)
        )
        most_rows = config.scheduler_config.max_num_seqs
        self._warm_up = WarmUp(most_rows, decoded_tokens(config), finds_prefixes(config))
        self._views = WeakTensorKeyDictionary()  # vLLM frees a cache by dropping its own references

    def _caches(self, layer: Any, kv_cache: Tensor) -> dict[str, Any]:
        """Views of `[pages, heads, page_size, row]`, which cost more host time than a launch."""
        if (views := self._views.get(kv_cache)) is None:
            # A plain view would hold its base, which may be the key.
            views = self._views[kv_cache] = self._split(layer, kv_cache.detach())
        if kv_cache.itemsize > 1:
            return views
        return {**views, "k_scale": layer._k_scale, "v_scale": layer._v_scale}

    def _split(self, layer: Any, pool: Tensor) -> dict[str, Any]:
        if self.kv_cache_dtype == "nvfp4":
            return nvfp4.views_of(pool, self.num_kv_heads, self.head_size, layer.head_size_v)
        fp8 = FP8_DTYPES.get(self.kv_cache_dtype)
        keys, values = (
            (pool.view(fp8) if fp8 else pool).transpose(1, 2).tensor_split([self.head_size], -1)
        )
        return {"key_cache": keys, "value_cache": values}

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if kv_cache.numel():  # there is none while vLLM measures its memory
            tokens = min(len(key), len(slot_mapping))  # either may be padded
            caches = self._caches(layer, kv_cache)
            append_kv(key[:tokens], value[:tokens], slots=slot_mapping[:tokens], **caches)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError("paged_decode_attn does not quantise its output")
        if attn_metadata is None:
            return output.zero_()
        step, tokens = attn_metadata.step, attn_metadata.num_actual_tokens
        reach = 0 if attn_metadata.causal else (self._window or LONGEST_ROW) - 1
        query, caches = query[:tokens], self._caches(layer, kv_cache)
        if self.dcp_world_size > 1:
            new = key[:tokens], value[:tokens]
            self._across_ranks(query, new, caches, attn_metadata, reach, output[:tokens])
            return output
        attend: Any = functools.partial(self._attend, sinks=self.sinks, lookahead=reach, **caches)
        if query.itemsize == 1:
            attend = functools.partial(attend, q_scale=layer._q_scale)

        def into_new_output(query: Tensor, step: Step) -> None:
            attend(query, step, out=output.new_empty(len(query), *output.shape[1:]))

        options = self._window, self.logits_soft_cap, self.alibi_slopes is None, self.sinks is None
        self._warm_up(into_new_output, query, step, caches["key_cache"], *options, self._invariant)
        attend(query, step, out=output[:tokens])
        return output

    def _attend(self, query: Tensor, step: Step, **options: Any) -> Any:
        return paged_decode_attention(
            query, **step._asdict(), scale=self.scale, window=self._window,
            softcap=self.logits_soft_cap or None, alibi_slopes=self.alibi_slopes,
            batch_invariant=self._invariant, **options,
        )  # fmt: skip

    def _across_ranks(
        self,
        query: Tensor,
        new: tuple[Tensor, Tensor],
        caches: dict[str, Any],
        metadata: Metadata,
        reach: int,
        out: Tensor,
    ) -> None:
        """Each rank serves the whole group's heads over its share of the older keys."""
        group, step, bounds = get_dcp_group(), metadata.step, metadata.query_start_loc
        everyones = group.all_gather(query.contiguous(), dim=1)
        share = self._attend(everyones, step, **caches, new_tokens_cached=False, return_lse=True)
        older, older_lse = merge_across_ranks(*share, group, return_lse=True)
        in_order = torch.arange(len(query), device=query.device)
        own, own_lse = self._attend(
            query, step._replace(block_table=in_order, seq_lens=bounds.diff()), page_indptr=bounds,
            key_cache=new[0][:, None], value_cache=new[1][:, None], sinks=self.sinks,
            lookahead=reach, return_lse=True,
        )  # fmt: skip
        merge_states((older, own), (older_lse, own_lse), out=out)
