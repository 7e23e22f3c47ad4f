"""Where a model's text decoder lies, among its head and its towers for images or sound."""

from collections.abc import Iterator
from typing import Any


def decoder_path(model: Any) -> list[Any]:
    """The models within `model` that hold its token embeddings, from the outermost to the decoder."""
    from transformers import PreTrainedModel

    embeddings = model.get_input_embeddings()
    names = next((n for n, module in model.named_modules() if module is embeddings), "").split(".")
    owners = (model.get_submodule(".".join(names[:end])) for end in range(1, len(names)))
    return [owner for owner in owners if isinstance(owner, PreTrainedModel)]


def text_modules(model: Any) -> Iterator[tuple[str, Any]]:
    """By name, without what lies beside the decoder in a model around it."""
    path, aside = decoder_path(model), set[Any]()
    if len(path) > 1:
        aside = set(path[0].modules()) - {*path, *path[-1].modules()}
    return ((name, module) for name, module in model.named_modules() if module not in aside)
