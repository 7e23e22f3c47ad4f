"""MLA for vLLM. Decode rows are ours; prompts stay with vLLM, which expands their latents."""

import warnings
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

from ..._paged.append import append_kv
from ..._paged.checks import LATENTS, has_head_sizes
from ..._paged.mla import mla_attention
from .compat import FLAT_CACHE_DTYPES, FP8_DTYPES, decoded_tokens
from .support import require_served, require_understood

Tensor = torch.Tensor


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # A rank's share of the keys is worked out in `build`.
        self.supports_draft_decode_metadata_update = self.dcp_world_size == 1

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """A step reads the buffers that the draft has just advanced."""

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        require_understood(common_attn_metadata)
        if not common_attn_metadata.causal:
            raise ValueError("paged_decode_attn does not serve MLA that is not causal")
        return super().build(common_prefix_len, common_attn_metadata, fast_build)


class LatentBackend(MLACommonBackend):
    # vLLM reads any FP8 latents as e4m3 for its prompts.
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        d for d in FLAT_CACHE_DTYPES if d != "fp8_e5m2"
    ]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return any(head_size >= latent and has_head_sizes(head_size, latent) for latent in LATENTS)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    supports_batch_invariance = staticmethod(lambda: True)


def _turn_off_prefix_cache(config: Any) -> None:
    """vLLM's prompts get other bits after a hit. It turns the cache off for its own back ends only."""
    cause = "vLLM's MLA prompts are not batch-invariant after a hit in the prefix cache"
    if config.model_config.is_hybrid:  # whose other layers are already set up for it
        raise ValueError(f"{cause}; pass --no-enable-prefix-caching")
    warnings.warn(f"{cause}, so paged_decode_attn turns that cache off", stacklevel=2)
    config.cache_config.enable_prefix_caching = False


class LatentImpl(MLACommonImpl):
    can_return_lse_for_decode = supports_dcp = True
    _warmed: ClassVar[set[object]] = set()

    def __init__(self, **given: Any) -> None:
        config = get_current_vllm_config()
        # vLLM's base class takes these and forgets them.
        lacking = ("alibi_slopes", "sliding_window", "logits_soft_cap")
        require_served(config, given["attn_type"], **{name: given[name] for name in lacking})
        super().__init__(**given)
        if self.kv_lora_rank not in LATENTS:
            raise ValueError(f"kv_lora_rank is {self.kv_lora_rank}; expected 256 or 512")
        self.supports_quant_query_input = False
        self._invariant = envs.VLLM_BATCH_INVARIANT
        if self._invariant and config.cache_config.enable_prefix_caching:
            _turn_off_prefix_cache(config)
        self._most_rows, self._decoded = (
            config.scheduler_config.max_num_seqs,
            decoded_tokens(config),
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if skip_scale:
            raise ValueError("paged_decode_attn does not serve a write with skip_scale")
        if kv_cache.numel() == 0:
            return
        fp8, slots = FP8_DTYPES.get(kv_cache_dtype), slot_mapping.flatten()[: len(kv_c_normed)]
        pool, scale = (kv_cache.view(fp8), k_scale) if fp8 else (kv_cache, None)
        parts = pool[:, :, None].tensor_split([self.kv_lora_rank], -1)
        new = kv_c_normed[: len(slots), None], k_pe.flatten(1)[: len(slots), None]
        if self.qk_rope_head_dim:
            append_kv(new[0], new[1], parts[0], parts[1], slots, k_scale=scale, v_scale=scale)
        else:
            super().do_kv_cache_update(
                kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale
            )

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        """All rows have as many tokens."""
        cache, rows = kv_c_and_k_pe_cache, attn_metadata.decode
        parts = q if isinstance(q, tuple) else (q,)
        scale, wants_lse = layer._k_scale if cache.itemsize == 1 else None, self.dcp_world_size > 1

        def attend(parts: tuple[Tensor, ...], table: Tensor, lengths: Tensor) -> Any:
            by_row = tuple(part.unflatten(0, (len(lengths), -1)) for part in parts)
            return mla_attention(
                (by_row[0], by_row[1]) if len(by_row) == 2 else by_row[0], cache, table, lengths,
                scale=self.scale, cache_scale=scale, return_lse=wants_lse,
                batch_invariant=self._invariant,
            )  # fmt: skip

        kind = parts[0].shape[1:], parts[0].dtype, cache.device, cache.dtype, cache.stride()
        if kind not in self._warmed and not (
            cache.is_cuda and torch.cuda.is_current_stream_capturing()
        ):
            self._warm_up(attend, parts, rows)
            self._warmed.add(kind)
        result = attend(parts, rows.block_table, rows.seq_lens)
        if wants_lse:
            return result[0].flatten(0, 1), result[1].flatten(0, 1)
        return result.flatten(0, 1), None

    def _warm_up(self, attend: Any, parts: tuple[Tensor, ...], like: Any) -> None:
        most = self._most_rows
        zeros = [part.new_zeros(most * self._decoded, *part.shape[1:]) for part in parts]
        table, lengths = like.block_table[:1].expand(most, -1), like.seq_lens.new_zeros(most)
        for rows in range(1, most + 1):
            for tokens in range(1, self._decoded + 1):
                attend(tuple(x[: rows * tokens] for x in zeros), table[:rows], lengths[:rows])
