"""Any model's own step as a CUDA graph.

The model prepares each step's inputs and masks on the host, as ever. The graph replays if they are
laid out like those that it was captured with.
"""

import abc
import contextlib
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._compat import caches, compat
from .._compat.foreign_code import QUANTISERS, foreign_module
from .._compat.request import NOT_FINITE, Request, Unsupported, require_room
from .._compat.state import attributes, described
from .._model import op_checks
from .._model.support import why_not_finite
from .._ops.cuda_graph import CudaGraph
from .._runtime.internals import pytree
from . import static_cache
from .rehearsal import Constants, Watch, tensors_in
from .substitutes import Substitutes
from .windows import counting_on_device

Tensor = torch.Tensor
_REHEARSED = 2  # the second step shows what the first left behind


class _Graph(NamedTuple):
    layouts: list[object]
    inputs: dict[str, Any]
    replay: CudaGraph[Any] | None  # the interpreter gets none
    addresses: set[int] | None  # of the tensors that a step touches
    state: list[object]


class GraphedStep(abc.ABC):
    """The static cache, the rehearsal and the graph. A subclass gives the passes their inputs."""

    name = "own step"

    def __init__(self, model: Any, length: int, cause: str) -> None:
        self._model, self._cause = model, cause
        self._inputs: dict[str, Any] = {}
        self._cache, self._length = caches.empty_static(model, length), length
        self.length = caches.static_length(self._cache) or length
        # Where every layer is a whole window, a longer cache is the same and has no end.
        longer = caches.static_length(caches.empty_static(model, length + 1))
        self._room = length if longer == length + 1 else math.inf
        with torch.inference_mode(False):
            self._count = torch.zeros((), dtype=torch.long, device=model.device)
        self._constants, self._foreign = Constants(), foreign_module(model)
        self._users_module = foreign_module(model, QUANTISERS)
        self._graph: _Graph | None = None
        self._replays = self.refused_for_good = False
        self._launched: Any = None

    @property
    def graphed(self) -> bool:
        return self._replays and self._model.device.type == "cuda"

    @property
    def eager_ops(self) -> list[str]:
        return [f"the model's own step: {self._cause}"]

    @abc.abstractmethod
    def _prompt(self, request: Request, cache: Any) -> Any:
        """The prefill's outputs. It leaves the steps' other inputs in `_inputs`."""

    @abc.abstractmethod
    def _inputs_of_step(self, text: Tensor) -> dict[str, Any]: ...

    def _after(self, outputs: Any) -> None:  # noqa: B027
        """A pass has ended."""

    def _with_kernels(self, inputs: dict[str, Any]) -> Any:
        return self._forward(inputs)

    def _addresses(self, watch: Watch) -> set[int] | None:
        """Of the tensors that a step reads, or None for all."""
        return None

    def prefill(self, request: Request) -> Tensor:
        self._tokens, self._launched = request.past + request.fed, None
        require_room(self._tokens, self._room)
        # Tensors made in inference mode could not be updated by a later call outside it.
        with torch.inference_mode(False), torch.no_grad():
            # To some models an emptied cache is not a new one, so the graph's own cannot serve here.
            fresh = caches.empty_static(self._model, self._length)
            static_cache.load(fresh, request.cache, request.past)
            outputs = self._prompt(request, fresh)
            if not static_cache.holds_only(fresh, self._tokens):
                raise Unsupported("the model's cache holds more than the text's tokens")
            if not (self._graph and static_cache.overwrite(self._cache, fresh)):
                self._cache, self._graph = fresh, None
            self._inputs[request.cache_name] = self._cache
            self._replays = min(request.steps, self._room - self._tokens) >= _REHEARSED
            if self._replays and request.may_change_model and self._users_module:
                self._replays = False
                warnings.warn(
                    f"the steps run outside a graph: {self._users_module} may read what your "
                    "processor, criterion or streamer changes",
                    stacklevel=2,
                )
            if self._replays:
                self.refused_for_good = True
                with compat.decoding(self._model):
                    self._prove_graph(request.input_ids, outputs.logits[:, -1:].argmax(-1))
                self.refused_for_good = False
        return outputs.logits

    def step(self, text: Tensor) -> Tensor:
        if self._launched is None:
            require_room(self._tokens + 1, self._room)
            self.launch_ahead(text)
        return self._finish_step(self._launched)

    def can_launch_ahead(self, for_good: bool) -> bool:
        return self.graphed and self._tokens < self._room and not for_good

    def finish(self, cache: Any | None) -> None:
        self._join()
        self._inputs, self._launched = {}, None
        if cache is not None:
            static_cache.store(self._cache, cache, self._tokens)

    def _prepared(self, text: Tensor) -> dict[str, Any]:
        self._count.fill_(self._tokens)
        # An upload of a constant would wait for the step before.
        with self._constants if self._replays else contextlib.nullcontext():
            return self._inputs_of_step(text)

    def _forward(self, inputs: dict[str, Any]) -> Any:
        with counting_on_device(self._cache, self._count, self._room), self._constants:
            return self._model(**inputs, return_dict=True)

    def launch_ahead(self, text: Tensor) -> None:
        inputs, graph = self._prepared(text), self._graph
        if not self._replays:  # nothing was rehearsed, and it is too late to refuse
            self._launched = self._model(**inputs, return_dict=True)
            return
        if not (graph and _layouts(inputs) == graph.layouts):
            self._launched = self._forward(inputs)
            return
        for buffer, tensor in zip(tensors_in(graph.inputs), tensors_in(inputs), strict=True):
            buffer.copy_(tensor)
        if graph.replay:
            graph.replay.launch()
        self._launched = graph.replay.result if graph.replay else self._with_kernels(graph.inputs)

    def _join(self) -> None:
        if self._graph and self._graph.replay:
            self._graph.replay.join()

    def _finish_step(self, outputs: Any) -> Tensor:
        self._join()
        self._tokens, self._launched = self._tokens + 1, None
        compat.set_window_counts(self._cache, self._tokens)
        self._after(outputs)
        return outputs.logits

    def _prove_graph(self, prompt: Tensor, token: Tensor) -> None:
        """Keep or make a graph whose steps equal the eager ones, from the state after the prefill."""
        texts = [
            torch.cat([prompt, *[token.to(prompt.device)] * n], 1) for n in range(1, _REHEARSED + 1)
        ]
        if self._graph and self._still_holds(self._graph, texts[0]):
            return
        self._graph = None
        watch = Watch(
            tensors_in([attributes(m) for m in self._model.modules()]), self._model.device
        )
        with self._undone():
            expected: list[Tensor] = []
            before, layouts = self._state(None), []
            for text in texts:
                layouts.append(_layouts(inputs := self._prepared(text)))
                with watch:
                    outputs = self._forward(inputs)
                expected.append(self._finish_step(outputs))
                _require_unchanged(before, self._state(None), layouts)
        with self._undone():
            inputs = pytree.tree_map_only(Tensor, torch.clone, self._prepared(texts[0]))
            self._with_kernels(inputs)  # checks them
            replay = self._record(inputs) if self._model.device.type == "cuda" else None
        addresses = self._addresses(watch)
        self._graph = _Graph(layouts[0], inputs, replay, addresses, self._state(addresses))
        if any(logits.isnan().any() for logits in expected):
            self.refused_for_good = False  # another prompt may not overflow
            raise Unsupported(why_not_finite(self._model) or NOT_FINITE)
        if not self._replays_as(texts, expected):
            raise Unsupported("a replay of the model's step differs from the step")

    def _still_holds(self, graph: _Graph, text: Tensor) -> bool:
        if graph.state != self._state(graph.addresses):
            return False
        if graph.layouts != _layouts(self._prepared(text)):
            return False
        if not self._foreign:
            return True
        # Code that is not transformers' may read what we do not watch, such as a global.
        with self._undone():
            expected = self._forward(self._prepared(text)).logits
        return self._replays_as([text], [expected])

    def _record(self, inputs: dict[str, Any]) -> CudaGraph[Any]:
        try:
            return CudaGraph(lambda: self._with_kernels(inputs), self._model.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:  # the same step has just run outside a capture
            cause = str(failure).strip().partition("\n")[0]
            raise Unsupported(f"CUDA cannot capture the model's step ({cause})") from failure

    def _replays_as(self, texts: list[Tensor], expected: list[Tensor]) -> bool:
        with self._undone():
            same = [
                torch.equal(self.step(text), logits)
                for text, logits in zip(texts, expected, strict=True)
            ]
        return all(same) or not op_checks.checks_orders(self._model.device)

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Steps inside leave no trace in the cache."""
        tokens, inputs, saved = self._tokens, self._inputs, []
        self._inputs = dict(inputs)
        for layer in self._cache.layers:
            for name, value in vars(layer).items():
                reach = slice(tokens + _REHEARSED)
                parts = (
                    [value[:, :, reach]]
                    if name in ("keys", "values") and value is not None
                    else tensors_in(value)
                )
                saved += [(part, part.clone()) for part in parts]
        yield
        for part, before in saved:
            part.copy_(before)
        self._tokens, self._inputs = tokens, inputs
        compat.set_window_counts(self._cache, tokens)

    def _state(self, addresses: set[int] | None) -> list[object]:
        """All on the host that a step may branch on, and where its tensors lie."""
        owners = (*self._model.modules(), self._cache, *self._cache.layers)
        return [
            (type(owner).__name__, name, described(value, addresses))
            for owner in owners
            for name, value in attributes(owner).items()
            if name != compat.WINDOW_COUNT
        ]


class OwnStepRunner(GraphedStep):
    """With eager's bits."""

    def __init__(self, model: Any, substitutes: Substitutes, length: int, cause: str) -> None:
        super().__init__(model, length, cause)
        self._substitutes = substitutes

    @property
    def eager_ops(self) -> list[str]:
        return [*super().eager_ops, *self._substitutes.eager_ops]

    def _prompt(self, request: Request, cache: Any) -> Any:
        self._inputs = {**request.inputs, request.cache_name: cache}
        with self._substitutes.in_prefill(
            -1 if request.settings.prefill_chunk_size else request.past
        ):
            outputs = compat.prefill(self._model, request.input_ids, request.settings, self._inputs)
        self._after(outputs)
        return outputs

    def _inputs_of_step(self, text: Tensor) -> dict[str, Any]:
        return self._model.prepare_inputs_for_generation(
            text, next_sequence_length=1, **self._inputs
        )

    def _after(self, outputs: Any) -> None:
        self._inputs = compat.next_inputs(self._model, outputs, self._inputs)

    def _with_kernels(self, inputs: dict[str, Any]) -> Any:
        with self._substitutes.in_step():
            return self._forward(inputs)

    def _addresses(self, watch: Watch) -> set[int] | None:
        return watch.addresses


def _layouts(inputs: dict[str, Any]) -> list[object]:
    """A graph bakes in all but the values of the tensors on the card."""
    card = next((t.device for t in tensors_in(inputs) if t.is_cuda), torch.device("cpu"))
    leaves, structure = pytree.tree_flatten(inputs)
    return [structure] + [
        described(leaf, None) if not isinstance(leaf, Tensor)
        else (leaf.shape, leaf.dtype) if leaf.device == card
        else leaf.tolist()
        for leaf in leaves
    ]  # fmt: skip


def _require_unchanged(before: list[Any], after: list[Any], layouts: list[list[object]]) -> None:
    if layouts[0] != layouts[-1]:
        raise Unsupported("the inputs of the model's step grow with the text")
    if before != after:
        owner, name, _ = next(
            iter([x for x in after if x not in before] or [x for x in before if x not in after])
        )
        raise Unsupported(f"the model's step changes {owner}.{name} on the host")
