"""The back ends behind vLLM's `attention_backend="CUSTOM"`."""

from typing import Any


def __getattr__(name: str) -> Any:
    """vLLM has one name for plug-ins, but a model with latents needs a class of another kind."""
    if name != "Backend":
        raise AttributeError(name)
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from .latent import LatentBackend

        return LatentBackend
    from .backend import PagedBackend

    return PagedBackend
