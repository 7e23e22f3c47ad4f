"""A model that transformers has loaded with the hub's kernels is served, against its own code."""

import copy
import types

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore, verify
from kernel_testing import assert_same_bits

kernels = pytest.importorskip("kernels", minversion="0.19")
from kernel_testing.inputs.models import (  # noqa: E402
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
]


# Each differs plainly from the code that it replaces.
class RMSNorm(torch.nn.Module):
    def forward(self, hidden_states):
        return hidden_states * self.weight


class SiLU(torch.nn.Module):
    def forward(self, input):
        return input.relu()


class Rotary(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


class Repository:
    def __init__(self, layer):
        self.layer_name, self.load = layer.__name__, lambda: layer


def with_and_without_kernels(kind, device):
    plain = small_model(kind, device, num_hidden_layers=1)
    layers = {"RMSNorm": RMSNorm, "SiLU": SiLU, "rotary_pos_emb": Rotary}
    mapping = {name: {device.type: Repository(layer)} for name, layer in layers.items()}
    with kernels.use_kernel_mapping(mapping, inherit_mapping=False):
        model = kernels.kernelize(copy.deepcopy(plain), mode=kernels.Mode.INFERENCE)
    found = kernels.get_kernelized_layers(model)
    assert found.layers and found.funcs
    return model, plain


@pytest.mark.usefixtures("_exact_ops")
@pytest.mark.parametrize(("kind", "tier"), [("llama", "fused"), ("ministral", "own step")])
def test_default_mode(device, kind, tier):
    model, plain = with_and_without_kernels(kind, device)
    prompt = torch.randint(1, 300, (2, 9), device=device)
    before = model(prompt).logits
    ours = generate_with_logits(accelerate(model), prompt, max_new_tokens=4)
    theirs = generate_eagerly(plain, prompt, 256, max_new_tokens=4)
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert last_run(model).tier == tier and verify(model, steps=2)
    assert_same_bits(model(prompt).logits, before)


@pytest.mark.usefixtures("_chained_dots", "_plain_norms_and_rotary")
def test_invariant_mode_and_restore(device):
    model, plain = with_and_without_kernels("llama", device)
    text = torch.randint(1, 300, (1, 5), device=device)
    before, expected = model(text).logits, accelerate(plain, invariant=True)(text).logits
    assert_same_bits(accelerate(model, invariant=True)(text).logits, expected)
    assert verify(model, text, steps=1)
    for target in (copy.deepcopy(model), model):
        assert_same_bits(restore(target)(text).logits, before)


def test_the_users_own_forward_over_a_kernel_is_refused(device):
    model, _ = with_and_without_kernels("llama", device)
    model.model.norm.forward = types.MethodType(lambda _, states: states, model.model.norm)
    with pytest.raises(ValueError, match=r"model\.norm has a replaced forward"):
        accelerate(model)
