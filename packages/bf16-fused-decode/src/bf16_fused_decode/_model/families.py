"""How the supported model families differ. What a module itself shows is read from the module."""

from typing import Any, NamedTuple

from .._runtime.wrappers import class_of


class Family(NamedTuple):
    norm_style: str = "llama"
    # A layer's norms, by attribute name.
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    query_key_norm: str | None = None  # over each "head", or over the "projection"
    has_multipliers: bool = False  # of the embeddings, each block's update and the logits
    caps_scores: bool = False
    half_width_tables: bool = False
    rounds_shifted_scores: bool = False
    router: str | None = None  # if it takes the top of a softmax: "rounded" or "fp32" weights
    routes_in_fp32: bool = False  # so its router's fp32 weight is no master weight


_GEMMA = Family(
    "gemma",
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)
_OLMO = _GEMMA._replace(
    norm_style="olmo", before_attention=None, before_mlp=None, query_key_norm="projection"
)
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(),
    "Qwen2ForCausalLM": Family(),
    "Qwen3ForCausalLM": Family(query_key_norm="head"),
    "Qwen3MoeForCausalLM": Family(query_key_norm="head", router="rounded"),
    "MixtralForCausalLM": Family(router="fp32"),
    "Gemma2ForCausalLM": _GEMMA._replace(caps_scores=True),
    "Gemma3ForCausalLM": _GEMMA._replace(query_key_norm="head"),
    "Phi3ForCausalLM": Family(),
    "SmolLM3ForCausalLM": Family(),
    "GraniteForCausalLM": Family(has_multipliers=True),
    "Olmo2ForCausalLM": _OLMO,
    "Olmo3ForCausalLM": _OLMO,
    "GptOssForCausalLM": Family("olmo", half_width_tables=True, rounds_shifted_scores=True),
    "MiMoV2FlashForCausalLM": Family(rounds_shifted_scores=True, routes_in_fp32=True),
}
# By the class of the model's activation module.
ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


def family_of(model: Any) -> Family | None:
    """A subclass or remote code may compute anything, so only transformers' own classes count."""
    kind = class_of(model)
    return (
        FAMILIES.get(kind.__name__) if kind.__module__.startswith("transformers.models.") else None
    )
