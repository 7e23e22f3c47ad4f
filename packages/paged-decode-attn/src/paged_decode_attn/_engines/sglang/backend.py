"""Attention for SGLang's model runner."""

import functools
from typing import Any

import torch
from sglang.kernels.ops.speculative.spec_tree import TreeMaskMode
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.attention.verify_mask import VerifyMask
from sglang.srt.layers.radix_attention import AttentionType
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec

from ..._paged.append import append_kv
from ..._paged.attention import paged_decode_attention
from ..._paged.checks import LONGEST_ROW
from ..steps import Step, WarmUp, gains_from_fp8_queries
from .metadata import describe
from .support import require_no_keywords, require_served

Tensor = torch.Tensor
_E4M3 = torch.float8_e4m3fn
_E4M3_MAX = torch.finfo(_E4M3).max


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    verify_mask: VerifyMask | None = None

    def __init__(self, runner: Any) -> None:
        self._runner, self._decoded = runner, runner.decode_num_tokens_per_req()
        require_served(runner, self._decoded)
        self._invariant = get_exec().deterministic.enable_deterministic_inference
        self.token_to_kv_pool, self.runner_ids = runner.token_to_kv_pool, runner.runner_ids
        self.req_to_token_pool = runner.req_to_token_pool
        rows = len(self.req_to_token_pool.req_to_token)
        self._warm_up = WarmUp(rows, self._decoded)
        if runner.spec_algorithm.is_speculative():
            masks = torch.ones(rows * self._decoded**2, dtype=torch.bool, device=runner.device)
            self.verify_mask = VerifyMask(masks, TreeMaskMode.QLEN_ONLY, rows)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        counts = forward_batch.extend_seq_lens_cpu
        self._describe(forward_batch, max(counts) if counts else None)

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        self._describe(forward_batch, None)

    def _describe(self, batch: Any, longest: int | None) -> None:
        if not batch.forward_mode.is_idle():
            masks = self.verify_mask and self.verify_mask.buffer
            self.forward_metadata = describe(self._runner, batch, masks, longest, self._decoded)

    def shared_read_ends(self, mode: Any) -> SharedReadEnds:
        """Every layer reads SGLang's table, so its scheduler must not write there before the end."""
        decodes = mode.is_decode() or mode.is_target_verify()
        return SharedReadEnds.POST_REPLAY if decodes else SharedReadEnds.UNKNOWN

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """A graph reads SGLang's own buffers."""

    def update_verify_buffers_to_fill_after_draft(self, *_: Any) -> None:
        """The draft writes its masks where the step reads them."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        require_no_keywords(others)
        query, metadata = q.reshape(len(q), layer.tp_q_head_num, -1), self.forward_metadata
        step, slots = metadata.step, forward_batch.out_cache_loc
        if metadata.window_step and self.kv_layers.plays(
            layer.layer_id, IdSpaceKind.SLIDING_WINDOW
        ):
            step, slots = metadata.window_step, metadata.window_slots
        caches = self._caches(layer)
        if caches["key_cache"].shape[2:] != (layer.tp_k_head_num, layer.qk_head_dim):
            if self._invariant:
                raise ValueError("expanded latents cannot have a decode step's bits; expected MLA")
            step, caches = _own_keys(step, k, v, forward_batch)
        elif save_kv_cache and k is not None and v is not None:
            self._store(k, v, slots[: len(k)], caches)
        attend: Any = functools.partial(
            _attend, layer, sinks=sinks, batch_invariant=self._invariant, **caches
        )
        options = _options_of(layer), sinks is None, self._invariant
        self._warm_up(attend, query, step, caches["key_cache"], *options)
        tree = metadata.tree_mask
        return attend(query, step, tree_mask=None if tree is None else tree[: len(q)]).flatten(1)

    forward_decode = forward_extend

    def _caches(self, layer: Any) -> dict[str, Any]:
        keys, values = self.kv_layers.read(layer.layer_id).kv()
        if keys.dim() != 3:
            raise ValueError(f"the pool has shape {list(keys.shape)}; expected [slots, heads, D]")
        caches = {"key_cache": keys[:, None], "value_cache": values[:, None]}
        if keys.itemsize == 1 and layer.k_scale is not None:
            of_values = layer.k_scale if self._runner.use_mla_backend else layer.v_scale
            caches.update(k_scale=layer.k_scale, v_scale=of_values)
        return caches

    def _store(self, key: Tensor, value: Tensor, slots: Tensor, caches: dict[str, Any]) -> None:
        if self._runner.use_mla_backend:  # the values are the keys' first channels
            latent = value.shape[-1]
            key, value = key[..., :latent], key[..., latent:]
            pool = caches["key_cache"]
            caches = {**caches, "key_cache": pool[..., :latent], "value_cache": pool[..., latent:]}
        append_kv(key, value, slots=slots, **caches)


def _options_of(layer: Any) -> tuple[int | None, float | None, int]:
    window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else None
    reach = (window or LONGEST_ROW) - 1 if layer.attn_type != AttentionType.DECODER else 0
    return window, layer.logit_cap or None, reach


def _attend(layer: Any, query: Tensor, step: Step, **options: Any) -> Any:
    window, softcap, lookahead = _options_of(layer)
    options.update(step._asdict(), window=window, softcap=softcap, lookahead=lookahead)
    rounded = step.has_long_rows and options["key_cache"].dtype == _E4M3
    if rounded and gains_from_fp8_queries(
        query.device, query.shape[-1], options["batch_invariant"]
    ):
        # With no scale, as in SGLang's own back end. Decode rows would gain nothing.
        options["out"] = query.new_empty(*query.shape[:-1], options["value_cache"].shape[-1])
        query = query.clamp(-_E4M3_MAX, _E4M3_MAX).to(_E4M3)
    return paged_decode_attention(query, scale=layer.scaling, **options)


def _own_keys(
    step: Step, key: Tensor | None, value: Tensor | None, batch: Any
) -> tuple[Step, dict[str, Any]]:
    """MLA expands the latents of prompts that have no prefix, and attends over those alone."""
    if key is None or value is None or any(batch.extend_prefix_lens_cpu):
        raise ValueError("the layer's heads are not the pool's; expected its keys and no prefix")
    starts = batch.extend_seq_lens.cumsum(0) - batch.extend_seq_lens
    counting = torch.arange(2 * len(key), device=key.device).unfold(0, len(key), 1)
    step = step._replace(block_table=counting, table_rows=starts)  # row n counts up from n
    return step, {"key_cache": key[:, None], "value_cache": value[:, None]}
