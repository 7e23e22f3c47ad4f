"""A small real model, and the activations that its first layers see."""

import os
from pathlib import Path
from typing import Any

import pytest
import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "A lighthouse keeper on a small island wrote down the weather every hour, and one night in winter"
_LAYERS = (0, 11, 29)  # the middle and the last have this model's huge outliers


def load_smollm() -> tuple[Any, Any]:
    """The model, in bf16 with eager attention, and its tokenizer. Skips where they cannot be had."""
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            SMOLLM, dtype=torch.bfloat16, attn_implementation="eager"
        )
        return model, transformers.AutoTokenizer.from_pretrained(SMOLLM)
    except OSError as error:
        pytest.skip(f"{SMOLLM} cannot be loaded: {str(error).splitlines()[0]}")


def smollm_activations() -> list[dict[str, torch.Tensor]]:
    """For a few layers: the norm's input and weight, the unturned query and key, the value, the tables.

    For a machine with no network, name a file in `KERNEL_TESTING_ACTIVATIONS`: it is written where
    the model loads, and read wherever it exists.
    """
    name = os.environ.get("KERNEL_TESTING_ACTIVATIONS")
    if name and Path(name).exists():
        return list(torch.load(name))
    model, tokenizer = load_smollm()
    tokens = tokenizer(" ".join([PROMPT] * 4), return_tensors="pt").input_ids[:, :72]
    layers = []
    with torch.no_grad():
        hidden = model(tokens, output_hidden_states=True).hidden_states
        cos, sin = model.model.rotary_emb(hidden[0], torch.arange(tokens.shape[1])[None])
        for index in _LAYERS:
            norm, attention = (
                model.model.layers[index].input_layernorm,
                model.model.layers[index].self_attn,
            )
            layer = {
                "states": hidden[index],
                "weight": norm.weight.data,
                "cos": cos[0],
                "sin": sin[0],
            }
            for part in ("query", "key", "value"):
                projected = getattr(attention, f"{part[0]}_proj")(norm(hidden[index]))
                layer[part] = projected.unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            layers.append(layer)
    if name:
        torch.save(layers, name)
    return layers
