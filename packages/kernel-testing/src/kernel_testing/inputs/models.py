"""transformers models with random weights, and the `generate` that others are held to."""

import inspect
from typing import Any

import torch
import transformers

from ..compare import assert_same_bits
from ..memory import Device
from .tiny_models import shrunk

_SMALL = {
    **{"hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2, "vocab_size": 304},
    **{
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "initializer_range": 0.1,
    },
}
_MIXED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 16},
}
_DELTA_EXPERTS = {
    **{**_DELTA, "num_experts": 4, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
}
# Fused in the invariant mode alone.
DELTA_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _DELTA,
    "qwen3_5_moe_text": _DELTA_EXPERTS,
    "qwen3_next": _DELTA_EXPERTS,
}
SMALL_MODELS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"sliding_window": 16},
    "qwen2": {**_MIXED, "use_sliding_window": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {**_MIXED, "attn_logit_softcapping": 3.0, "query_pre_attn_scalar": 24},
    "gemma3_text": _MIXED,
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 64},
        **{"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"] * 2},
        **{"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 304},
        **{"final_logit_softcapping": 3.0, "use_double_wide_mlp": True},
    },
    "phi3": {"partial_rotary_factor": 0.5},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.22},
        **{"attention_multiplier": 0.125, "logits_scaling": 1.5},
    },
    "olmo2": {},
    "olmo3": _MIXED,
    "gpt_oss": {**_MIXED, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mimo_v2_flash": {
        **_MIXED,
        **{"head_dim": 48, "v_head_dim": 32, "num_key_value_heads": 1, "moe_intermediate_size": 64},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2},
    },
}
_LLAMA = {
    "vocab_size": 128256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
LLAMA_SHAPES: dict[str, dict[str, Any]] = {
    "1B": {**_LLAMA, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16},
    "8B": {**_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
}
_QWEN3 = {
    **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "head_dim": 128},
    **{"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936},
}
_QWEN3_5 = {
    **{"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "head_dim": 256},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "vocab_size": 248320},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": True},
    "rope_parameters": {
        **{"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        **{"mrope_section": [11, 11, 10], "mrope_interleaved": True},
    },
}
REAL_SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"Llama {size}": ("llama", sizes) for size, sizes in LLAMA_SHAPES.items()},
    "Qwen3-1.7B": ("qwen3", _QWEN3),
    "Qwen3.5-4B": ("qwen3_5_text", _QWEN3_5),
}


def random_config(model_type: str, **sizes: Any) -> Any:
    """It has no end token, so its model generates as many tokens as it is asked for."""
    tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    return transformers.AutoConfig.for_model(model_type, **tokens, **sizes)


def random_model(
    model_type: str, device: Device, dtype: torch.dtype = torch.bfloat16, **sizes: Any
) -> Any:
    config = random_config(model_type, **sizes)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def small_model(
    model_type: str, device: Device, dtype: torch.dtype = torch.bfloat16, **changes: Any
) -> Any:
    """Norm weights, biases and sinks are random too, so that leaving one out shows."""
    own = {**SMALL_MODELS, **DELTA_MODELS}.get(model_type, {})
    return _with_random_vectors(
        random_model(model_type, device, dtype, **{**_SMALL, **own, **changes})
    )


def small_multimodal(model_type: str, text_type: str, device: Device, **changes: Any) -> Any:
    """Around a small decoder. Tokens 5, 6 and 7 are the placeholders, and the towers are tiny."""
    own = {**SMALL_MODELS, **DELTA_MODELS}.get(text_type.replace("_unified", ""), {})
    config = shrunk(transformers.AutoConfig.for_model(model_type))
    config.text_config = random_config(text_type, **{**_SMALL, **own, **changes})
    for number, kind in enumerate(("image", "video", "audio"), 5):
        if hasattr(config, f"{kind}_token_id"):
            setattr(config, f"{kind}_token_id", number)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return _with_random_vectors(model.eval())


def _with_random_vectors(model: Any) -> Any:
    with torch.no_grad():
        scalars = [x for name, x in model.named_buffers() if name.endswith("layer_scalar")]
        for parameter in (*model.parameters(), *scalars):
            if parameter.dim() == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def generate_with_logits(model: Any, input_ids: torch.Tensor, **options: Any) -> Any:
    options = {"attention_mask": (input_ids != 0).long(), **options}
    return model.generate(input_ids, output_logits=True, return_dict_in_generate=True, **options)


def cache_of(result: Any) -> Any:
    """The cache that `generate` returned, under its name in this version of transformers."""
    return result["cache" if "cache" in result else "past_key_values"]


def generate_eagerly(model: Any, input_ids: torch.Tensor, cache_length: int, **options: Any) -> Any:
    """The class's own `generate`, with eager attention, a static cache and no compile."""
    configs = [m.config for m in model.modules() if hasattr(vars(m).get("config"), "sub_configs")]
    before = [config._attn_implementation for config in configs]
    options = {_cache_name(model): transformers.StaticCache(model.config, cache_length), **options}
    options = {"attention_mask": (input_ids != 0).long(), "disable_compile": True, **options}
    try:
        for config in configs:
            config._attn_implementation = "eager"
        return type(model).generate(
            model, input_ids, output_logits=True, return_dict_in_generate=True, **options
        )
    finally:
        for config, name in zip(configs, before, strict=True):
            config._attn_implementation = name


def _cache_name(model: Any) -> str:
    takes_params = "cache_params" in inspect.signature(model.forward).parameters
    return "cache_params" if takes_params else "past_key_values"


def assert_chat_is_eager(model: Any) -> None:
    """Two turns with the returned cache, twice, with padding and past a window of 16 tokens."""
    for length in (9, 20):
        text = torch.randint(1, 200, (2, length), device=model.device)
        text[0, :3] = 0
        ours, theirs = None, transformers.StaticCache(model.config, 256)
        for _ in range(2 if any(hasattr(layer, "keys") for layer in theirs.layers) else 1):
            options, name = {"max_new_tokens": 10, "suppress_tokens": [0]}, _cache_name(model)
            result = generate_with_logits(model, text, **options, **({name: ours} if ours else {}))
            expected = generate_eagerly(model, text, 256, **options, **{name: theirs})
            assert_same_bits(torch.stack(result.logits), torch.stack(expected.logits))
            ours, text = cache_of(result), torch.cat([result.sequences, text[:, -2:]], 1)


def assert_generates_its_forward_pass(
    model: Any, prompt: torch.Tensor, steps: int = 3, **options: Any
) -> Any:
    """Each row passes alone and without its padding."""
    result = generate_with_logits(
        model, prompt, max_new_tokens=steps, suppress_tokens=[0], **options
    )
    for text, logits in zip(result.sequences, torch.stack(result.logits, 1), strict=True):
        with torch.no_grad():
            alone = model(text[text != 0][None, :-1], logits_to_keep=steps).logits[0]
        assert_same_bits(logits, alone.float())
    return result


def word_tokenizer(texts: list[str]) -> Any:
    """Token 0 pads, 1 ends a text, and each word of `texts` is one."""
    import tokenizers

    words = dict.fromkeys(["<pad>", "<end>", *" ".join(texts).split()])
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: number for number, word in enumerate(words)})
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<end>"
    )
