"""An invariant model's own step as a CUDA graph. Its attention reads the static cache as pages."""

import functools
import math
from typing import Any

import torch

from .._compat import caches
from .._compat.masks import windows_kept
from .._compat.modules import replaced
from .._compat.request import Request, Unsupported
from .._model.base_ops import FusedOps
from .._model.families import Family
from .._model.training.experts import experts_in_step, is_experts
from .._model.training.inputs import text_positions
from .._model.training.texts import Step, find_texts, require_one_text
from .runner import GraphedStep

Tensor = torch.Tensor


class InvariantStepRunner(GraphedStep):
    def __init__(self, model: Any, length: int, cause: str) -> None:
        super().__init__(model, length, cause)
        ops = FusedOps(model, Family())
        self._experts = {
            module: functools.partial(experts_in_step, ops, module)
            for module in filter(is_experts, model.modules())
        }

    def _prompt(self, request: Request, cache: Any) -> Any:
        given, fed, device = request.inputs, request.fed, self._model.device
        name = "input_ids" if given.get("inputs_embeds") is None else "inputs_embeds"
        tokens = given.get(name, request.input_ids)[:, -fed:].to(device)
        is_token = torch.ones(len(tokens), self._tokens, dtype=torch.bool, device="cpu")
        if (mask := given.get("attention_mask")) is not None:
            is_token = mask.cpu() != 0
        positions = text_positions(given.get("position_ids"))
        positions = None if positions is None else positions[:, -fed:]
        texts = find_texts(tokens, request.past, is_token, positions)
        require_one_text(texts, is_token)
        most = self._tokens + request.steps
        if texts.has_gaps and any(kept and kept < most for kept in windows_kept(cache)):
            raise Unsupported("a text has padding inside, and may outgrow a sliding cache")
        self._lay_out(
            is_token, caches.rounded_length(most) if self._room == math.inf else self._room
        )
        self._inputs = {"use_cache": True}
        outputs = self._model(
            **{name: tokens, request.cache_name: cache}, attention_mask=is_token.to(device),
            use_cache=True, logits_to_keep=1, return_dict=True,
        )  # fmt: skip
        for layer in cache.layers if self._graph is None else ():
            if caches.has_keys(layer) and layer.is_initialized:
                # A token's heads lie together, as in a page.
                layer.keys, layer.values = (
                    x.transpose(1, 2).contiguous().transpose(1, 2)
                    for x in (layer.keys, layer.values)
                )
        return outputs

    def _lay_out(self, is_token: Tensor, most: float) -> None:
        """Every column after the prompt holds a token, so one table serves the call."""
        whole = torch.nn.functional.pad(is_token, (0, int(most) - self._tokens), value=True)
        columns = whole.argsort(dim=1, descending=True, stable=True)
        self._columns = columns.int().to(self._model.device)
        self._padding = (~is_token).sum(1).int().to(self._model.device)

    def _inputs_of_step(self, text: Tensor) -> dict[str, Any]:
        step = Step(self._columns, self._tokens + 1 - self._padding, self._count + 1)
        token = text[:, -1:].to(self._model.device).contiguous()
        return {**self._inputs, "input_ids": token, "attention_mask": step}

    def _forward(self, inputs: dict[str, Any]) -> Any:
        # No mask is built, so its sizes, which follow the host's count, must not be asked for.
        sizes = {self._cache: lambda *_, **__: (1, 0)}
        with replaced("forward", self._experts), replaced("get_mask_sizes", sizes):
            return super()._forward(inputs)
