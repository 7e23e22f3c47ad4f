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
    gates_attention: bool = False  # by half of each query head's projection
    has_multipliers: bool = False  # of the embeddings and of each block's update
    logits: str | None = None  # "scaled" or "capped"
    caps_scores: bool = False
    half_width_tables: bool = False
    rounds_shifted_scores: bool = False
    router: str | None = None  # if it takes the top of a softmax: "rounded" or "fp32" weights
    routes_in_fp32: bool = False  # so its router's fp32 weight is no master weight
    blocks: str = "usual"  # or "gemma4"
    has_delta_nets: bool = False  # which are fused in the invariant mode alone
    # What a multimodal class embeds in place of a placeholder: "pad", or 0 if it has "no embedding".
    placeholders: str | None = None


_GEMMA = Family(
    "gemma",
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
    logits="capped",
)
_GEMMA4 = _GEMMA._replace(norm_style="olmo", query_key_norm="head", blocks="gemma4")
_OLMO = _GEMMA._replace(
    norm_style="olmo",
    before_attention=None,
    before_mlp=None,
    query_key_norm="projection",
    logits=None,
)
_DELTA = Family("gemma", query_key_norm="head", gates_attention=True, has_delta_nets=True)
FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(),
    "Qwen2ForCausalLM": Family(),
    "Qwen3ForCausalLM": Family(query_key_norm="head"),
    "Qwen3MoeForCausalLM": Family(query_key_norm="head", router="rounded"),
    "Qwen3NextForCausalLM": _DELTA._replace(router="rounded"),
    "Qwen3_5ForCausalLM": _DELTA,
    "Qwen3_5MoeForCausalLM": _DELTA._replace(router="rounded"),
    "MixtralForCausalLM": Family(router="fp32"),
    "Gemma2ForCausalLM": _GEMMA._replace(caps_scores=True),
    "Gemma3ForCausalLM": _GEMMA._replace(query_key_norm="head"),
    "Gemma4ForCausalLM": _GEMMA4,
    "Gemma4UnifiedForCausalLM": _GEMMA4,
    "Phi3ForCausalLM": Family(),
    "SmolLM3ForCausalLM": Family(),
    "GraniteForCausalLM": Family(has_multipliers=True, logits="scaled"),
    "Olmo2ForCausalLM": _OLMO,
    "Olmo3ForCausalLM": _OLMO,
    "GptOssForCausalLM": Family("olmo", half_width_tables=True, rounds_shifted_scores=True),
    "MiMoV2FlashForCausalLM": Family(rounds_shifted_scores=True, routes_in_fp32=True),
}
# Classes that pass a text on to the decoder of such a family, with how they differ from its own.
_MULTIMODAL: dict[str, dict[str, Any]] = {
    "Gemma3ForConditionalGeneration": {"logits": None, "placeholders": "no embedding"},
    "Gemma4ForConditionalGeneration": {"placeholders": "pad"},
    "Gemma4UnifiedForConditionalGeneration": {"placeholders": "pad"},
    "LlavaForConditionalGeneration": {"logits": None},
    "Mistral3ForConditionalGeneration": {"logits": None},
    "Qwen3_5ForConditionalGeneration": {},
    "Qwen3_5MoeForConditionalGeneration": {},
}
# By the class of the model's activation module.
ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUTanh": "gelu_tanh"}


def family_of(model: Any) -> Family | None:
    if (name := _name_of(model)) not in _MULTIMODAL:
        return FAMILIES.get(name)
    stem = _name_of(decoder_of(model)).removesuffix("Model").removesuffix("Text")
    family = FAMILIES.get(f"{stem}ForCausalLM")
    return family and family._replace(**_MULTIMODAL[name])


def _name_of(module: Any) -> str:
    """A subclass or remote code may compute anything, so only transformers' own classes count."""
    kind = class_of(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else ""


def decoder_of(model: Any) -> Any:
    """Of a model of some family."""
    return getattr(model.model, "language_model", model.model)


def blocks_of(model: Any) -> list[Any]:
    decoder = decoder_of(model)
    return list(decoder.layers)[: decoder.config.num_hidden_layers]
