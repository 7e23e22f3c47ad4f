"""The steps that SGLang's scheduler would give its model runner, with its own radix cache."""

from array import array
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.common import release_kv_cache
from sglang.srt.mem_cache.radix_cache import RadixCache
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode, ForwardMode
from sglang.srt.sampling.sampling_params import SamplingParams

from ..inputs.paged import random_tree

Tensor = torch.Tensor
Row = dict[str, Any]


class Server:
    def __init__(self, runner: Any) -> None:
        self._runner, self.cached = runner, 0
        self.replayed: set[str] = set()  # the kinds of step that ran as graphs
        self._pools = {
            "req_to_token_pool": runner.req_to_token_pool,
            "token_to_kv_pool_allocator": runner.token_to_kv_pool_allocator,
        }
        self._radix = RadixCache(CacheInitParams(False, **self._pools, page_size=runner.page_size))

    @torch.no_grad()
    def generate(self, prompts: Sequence[Sequence[int]], new_tokens: int) -> list[Row]:
        """With speculation, the rows are the branches of one random tree after each prompt."""
        batch = self._admit(prompts)
        scores = self._forward(batch)
        if self._runner.spec_algorithm.is_speculative():
            return self._verify(batch, prompts)
        rows = [{"prompt": p, "tokens": [], "log_probabilities": []} for p in prompts]
        for step in range(new_tokens):
            best, tokens = scores.max(-1)
            for row, request, token, score in zip(rows, batch.reqs, tokens, best, strict=True):
                request.output_ids.append(int(token))
                _note(row, token, score)
            if step < new_tokens - 1:
                batch.input_ids = tokens
                batch.prepare_for_decode()
                scores = self._forward(batch)
        for request in batch.reqs:
            release_kv_cache(request, self._radix, checkpoint=True)
        return rows

    def _admit(self, prompts: Sequence[Sequence[int]]) -> Any:
        requests = [Req(str(n), "", array("q", p), SamplingParams()) for n, p in enumerate(prompts)]
        for request in requests:
            request.init_next_round_input(self._radix)
            request.lock = self._radix.lock(request.last_node)
            request.extend_end = len(request.origin_input_ids)
            self.cached += request.prefix_len
        batch = ScheduleBatch.init_new(
            requests, **self._pools, tree_cache=self._radix, model_config=self._runner.model_config,
            spec_algorithm=self._runner.spec_algorithm,
        )  # fmt: skip
        batch.prepare_for_extend()
        batch.input_ids = batch.prefill_input_ids_cpu.to(batch.device)
        return batch

    def _forward(self, batch: Any) -> Tensor:
        step = ForwardBatch.init_new(batch, self._runner, return_hidden_states_before_norm=False)
        output = self._runner.forward(step)
        if output.can_run_graph:
            self.replayed.add(batch.forward_mode.name)
        return output.logits_output.next_token_logits.float().log_softmax(-1)

    def _verify(self, batch: Any, prompts: Sequence[Sequence[int]]) -> list[Row]:
        from sglang.srt.speculative.eagle_info import EagleVerifyInput

        runner, count = self._runner, self._runner.decode_num_tokens_per_req()
        trees = torch.stack([random_tree(count, batch.device) for _ in prompts])
        drafts = torch.randint(1, runner.model_config.vocab_size, trees.shape[:2]).to(batch.device)
        masks = runner.attn_backend.verify_mask.buffer
        masks[: trees.numel()] = trees.flatten()
        slots = runner.token_to_kv_pool_allocator.alloc(drafts.numel())
        places = batch.seq_lens[:, None] + torch.arange(count, device=batch.device)
        table = runner.req_to_token_pool.req_to_token
        table[batch.req_pool_indices[:, None], places] = slots.view_as(drafts).to(table.dtype)
        batch.forward_mode, batch.input_ids = ForwardMode.TARGET_VERIFY, drafts.flatten()
        batch.out_cache_loc = slots
        batch.spec_info = EagleVerifyInput(
            batch.input_ids, masks, (batch.seq_lens[:, None] + trees.sum(-1) - 1).flatten(),
            None, None, None, None, spec_steps=count, topk=2, draft_token_num=count,
            capture_hidden_mode=CaptureHiddenMode.NULL, seq_lens_sum=None, seq_lens_cpu=None,
        )  # fmt: skip
        best, tokens = self._forward(batch).unflatten(0, drafts.shape).max(-1)
        rows = []
        for n, prompt in enumerate(prompts):
            for node, seen in enumerate(trees[n]):
                text = [*prompt, *drafts[n, seen].tolist()]
                rows.append({"prompt": text, "tokens": [], "log_probabilities": []})
                _note(rows[-1], tokens[n, node], best[n, node])
        return rows


def _note(row: Row, token: Tensor, log_probability: Tensor) -> None:
    row["tokens"].append(int(token))
    row["log_probabilities"].append(float(log_probability))
