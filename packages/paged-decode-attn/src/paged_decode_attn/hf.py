"""A back end for transformers' continuous batching. transformers is imported only when used."""

import functools
from typing import Any, TypeVar

from ._engines.continuous_batching import SteppedModel, attention
from ._engines.model_attention import SURVEY, survey_attention, survey_mask, windows_of
from ._runtime.spec import HALF_DTYPES
from ._runtime.wrappers import unwrapped

Model = TypeVar("Model")
IMPLEMENTATION = "paged|paged_decode_attn"
# From 5.19 on, a manager takes only such a name for attention that needs no mask.
_FLASH_LIKE = "flash_like_paged_decode_attn"


def enable(model: Model) -> Model:
    """Make `model.generate_batch` and its managers use our kernels. Other calls stay as they are."""
    _register()
    target = unwrapped(model)
    if not hasattr(target, "init_continuous_batching") or not target.is_backend_compatible():
        raise TypeError(
            f"model is a {type(model).__name__}; expected a generative transformers model "
            "whose attention back end can be replaced"
        )
    if target.dtype not in HALF_DTYPES:
        raise TypeError(f"model has dtype {target.dtype}; expected torch.bfloat16 or torch.float16")
    target.init_continuous_batching = functools.partial(_init_continuous_batching, target)
    return model


def disable(model: Model) -> Model:
    """Undo `enable` for managers made from now on."""
    vars(unwrapped(model)).pop("init_continuous_batching", None)
    return model


def _register() -> str:
    """Our attention's name in the installed transformers."""
    import transformers

    version = tuple(int(part) for part in transformers.__version__.split(".")[:2])
    if version < (5, 17):
        raise RuntimeError(
            f"transformers is {transformers.__version__}; hf.enable expects 5.17 or newer"
        )
    name = IMPLEMENTATION if version < (5, 19) else _FLASH_LIKE
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionInterface.register(SURVEY, survey_attention)
    transformers.AttentionMaskInterface.register(SURVEY, survey_mask)
    return name


def _init_continuous_batching(model: Any, *arguments: Any, **keywords: Any) -> Any:
    name = _register()
    # The model's own setter would look for a FlashAttention of that name.
    usual, model.config._attn_implementation = model.config._attn_implementation, SURVEY
    try:
        windows = windows_of(model)
        model.config._attn_implementation = name
        manager = type(model).init_continuous_batching(model, *arguments, **keywords)
    except BaseException:
        model.config._attn_implementation = usual
        raise
    if usual != name:
        manager._original_attn_impl = usual  # which the manager puts back when it stops
    manager.model = SteppedModel(model, name, windows)
    return manager
