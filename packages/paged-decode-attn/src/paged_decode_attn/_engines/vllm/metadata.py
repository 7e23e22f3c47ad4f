"""What vLLM builds once a step. It holds vLLM's own buffers, so one graph serves every step."""

import dataclasses
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens

from ..steps import Step
from .compat import decoded_tokens
from .support import require_understood

Tensor = torch.Tensor
# With less, a second pass costs more than the reads that it saves.
_LEAST_SHARED_KEYS, _LEAST_SHARING_ROWS = 256, 8


@dataclasses.dataclass
class Metadata:
    """Parts of vLLM read these fields by name, from any back end's metadata."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    step: Step  # with context parallelism, of this rank's keys before the new tokens


class Builder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._decoded, parallel = decoded_tokens(vllm_config), vllm_config.parallel_config
        self._local_lengths: Tensor | None = None
        if parallel.decode_context_parallel_size > 1 and getattr(
            kv_cache_spec, "dcp_sharded", True
        ):
            rows = vllm_config.scheduler_config.max_num_seqs
            self._local_lengths = torch.zeros(rows, dtype=torch.int32, device=device)
        self.supports_draft_decode_metadata_update = self._local_lengths is None

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """A step reads the buffers that the draft has just advanced."""

    def use_cascade_attention(self, common_prefix_len: int, query_lens: Any, **_: Any) -> bool:
        enough = common_prefix_len >= _LEAST_SHARED_KEYS and len(query_lens) >= _LEAST_SHARING_ROWS
        return enough and self._local_lengths is None

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        common, rows = common_attn_metadata, common_attn_metadata.num_reqs
        require_understood(common)
        bounds = common.query_start_loc[: rows + 1]
        step = Step(common.block_table_tensor[:rows], common.seq_lens[:rows])
        if self._local_lengths is not None:
            step = step._replace(seq_lens=self._local_lengths[:rows])
            step.seq_lens.copy_(self._own_share(common.seq_lens[:rows] - bounds.diff()))
        if common_prefix_len:
            step = step.sharing(common_prefix_len)
        # Such a graph is captured on one batch and replayed on any other with as many tokens.
        any_rows = self.vllm_config.compilation_config.cudagraph_mode.mixed_mode().name == "FULL"
        most = None if any_rows else max(common.max_query_len, 1)
        return Metadata(
            common.num_actual_tokens, common.max_query_len, common.max_seq_len, bounds,
            common.seq_lens, common.block_table_tensor, common.slot_mapping, common.causal,
            step.with_tokens(bounds, common.num_actual_tokens, most, self._decoded),
        )  # fmt: skip

    def _own_share(self, lengths: Tensor) -> Tensor:
        from vllm.distributed.parallel_state import get_dcp_group

        group, run = get_dcp_group(), self.vllm_config.parallel_config.cp_kv_cache_interleave_size
        return get_dcp_local_seq_lens(lengths, group.world_size, group.rank_in_group, run)
