"""A tiny random model of any of transformers' causal language models."""

import copy
import inspect
from typing import Any

import torch
import transformers

from ..memory import Device

WINDOW, _LAYERS, _VOCABULARY = 16, 4, 304
# Configs have many names for the same size. Only those that a config has are set.
_SIZES: dict[str, Any] = {
    name: value
    for value, names in [
        (128, "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width"),
        (128, "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim dim_ff"),
        (128, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size d_inner"),
        (64, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
        (64, "expert_ffn_hidden_size moe_shared_expert_intermediate_size"),
        (
            _LAYERS,
            "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
        ),
        (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
        (4, "decoder_attention_heads encoder_attention_heads"),
        (2, "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts"),
        (32, "head_dim dim_head kv_channels global_head_dim v_head_dim qk_nope_head_dim"),
        (32, "kv_lora_rank q_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim"),
        (16, "qk_rope_head_dim rotary_dim hidden_size_per_layer_input index_topk"),
        (16, "mamba_d_state ssm_state_size mamba_chunk_size chunk_size"),
        (4, "num_experts num_local_experts n_routed_experts moe_num_experts index_n_heads"),
        (4, "linear_num_key_heads linear_num_value_heads"),
        (1, "n_group topk_group first_k_dense_replace n_groups mamba_n_groups"),
        (8, "mamba_n_heads mamba_num_heads"),
        (32, "mamba_d_head mamba_head_dim"),
        (256, "mamba_d_ssm"),
        (WINDOW, "sliding_window attention_chunk_size window_size attention_window_size"),
        (_VOCABULARY, "vocab_size vocab_size_per_layer_input"),
        (0.1, "initializer_range"),
    ]
    for name in names.split()
}
# Some configs have no default for these.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
# Settings that depend on each other.
_SPECIAL: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 2, "intermediate_size": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16, "qk_head_dim": 48},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    "reformer": {"axial_pos_embds_dim": [64, 64]},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def causal_models() -> dict[str, str]:
    """Class names, by model type."""
    return dict(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_model(model_type: str, device: Device, dtype: torch.dtype = torch.bfloat16) -> Any:
    """It has no end token. Its vectors and zero weights are random too, so that a fault shows."""
    config = shrunk(transformers.AutoConfig.for_model(model_type))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > 1e8:
        raise ValueError(f"the config still has {size} parameters")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1 or (parameter.is_floating_point() and not parameter.any()):
                parameter += 0.1 * torch.randn_like(parameter)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0, use_cache=True)
    return model.to(device)


def shrunk(usual: Any) -> Any:
    """Built anew, so that the config derives its other fields from the small sizes."""
    kind, given = type(usual), dict[str, Any]()
    for name in inspect.signature(kind).parameters:
        value = vars(usual).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            given[name] = shrunk(value)
        elif name in _SIZES and (
            type(value) in (int, float) or (value is None and name in _NEEDED)
        ):
            given[name] = _SIZES[name]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            given[name] = 0 if name.startswith("pad") else _VOCABULARY - 1 - len(given)
        elif name == "is_decoder":
            given[name] = True
        elif isinstance(value, list) and len(value) == getattr(usual, "num_hidden_layers", None):
            given[name] = _few_layers(value)
    if "kv_lora_rank" in given and "num_key_value_heads" in given:  # latent attention has no groups
        given["num_key_value_heads"] = given["num_attention_heads"]
        given.pop("head_dim", None)
    return kind(**{**given, **_SPECIAL.get(usual.model_type, {})})


def _few_layers(kinds: list[Any]) -> list[Any]:
    """One of each kind at least."""
    distinct = [kind for n, kind in enumerate(kinds) if kind not in kinds[:n]]
    return (distinct * _LAYERS)[:_LAYERS]
