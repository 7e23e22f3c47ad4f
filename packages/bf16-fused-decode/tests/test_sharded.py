"""FSDP2 beside an unsharded model: two ranks on the CPU, or one on a card."""

import copy
import functools
import multiprocessing

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from bf16_fused_decode import accelerate, last_run, token_logprobs
from kernel_testing import assert_same_bits

pytest.importorskip("transformers")
from kernel_testing.inputs.models import generate_with_logits, small_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
    pytest.mark.filterwarnings("error:FSDP2-wrapped module"),
    pytest.mark.usefixtures("_plain_norms_and_rotary", "_plain_sums", "_exact_ops"),
]


@pytest.fixture
def on_each_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    backend, ranks = ("nccl", 1) if device.type == "cuda" else ("gloo", 2)

    def as_rank(work, rank):
        store = f"file://{tmp_path}/store"
        distributed.init_process_group(backend, store, rank=rank, world_size=ranks)
        work(rank, ranks)
        distributed.destroy_process_group()

    def forked(work, rank):
        torch.set_num_threads(1)  # the parent's threads are gone
        as_rank(work, rank)

    def run(work):
        if ranks == 1:
            return as_rank(work, 0)
        fork = multiprocessing.get_context("fork")  # which keeps the fixtures' patches
        children = [fork.Process(target=forked, args=(work, n), daemon=True) for n in range(ranks)]
        for child in children:
            child.start()
        for child in children:
            child.join(120)
            child.kill()
        assert [child.exitcode for child in children] == [0] * ranks

    return run


def shard(model, scheme):
    mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.bfloat16)
    settings = {
        "reshard_after_forward": True,
        **({} if scheme == "plain" else {"mp_policy": mixed}),
    }
    for layer in model.model.layers:
        fully_shard(layer, **settings)
    if scheme == "trainer's":
        tail = [model.model.norm, model.model.embed_tokens, model.lm_head]
        fully_shard(tail, **{**settings, "reshard_after_forward": False})
    return fully_shard(model, **settings)


def batch(rank, device):
    tokens = torch.randint(
        1, 300, (2, 9), generator=torch.Generator().manual_seed(rank), device="cpu"
    )
    tokens[0, :3] = 0
    return tokens.to(device), (tokens != 0).long().to(device)


@pytest.mark.parametrize(
    ("family", "scheme", "shard_first"),
    [("qwen3", "plain", True), ("olmo2", "mixed", False), ("qwen3_moe", "trainer's", False)],
)
def test_invariant_rollouts_and_steps(device, on_each_rank, family, scheme, shard_first):
    def work(rank, ranks):
        tied = scheme == "trainer's"
        model = small_model(family, device, torch.float32, tie_word_embeddings=tied)
        whole = accelerate(copy.deepcopy(model), invariant=True)
        steps = [
            functools.partial(accelerate, invariant=True),
            functools.partial(shard, scheme=scheme),
        ]
        for step in steps[:: -1 if shard_first else 1]:
            step(model)
        tokens, mask = batch(rank, device)
        for _ in range(2):
            new = 3 + 4 * rank  # a collective in a step would hang
            ours, theirs = (
                generate_with_logits(x, tokens, max_new_tokens=new) for x in (model, whole)
            )
            assert last_run(model).tier == "fused"
            assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))
            with torch.no_grad():
                expected = token_logprobs(whole, tokens, mask)
                assert_same_bits(token_logprobs(model, tokens, mask), expected)
            found = token_logprobs(model, tokens, mask)
            assert_same_bits(found.detach(), expected)
            found.sum().backward()
            for other in range(ranks):
                token_logprobs(whole, *batch(other, device)).sum().div(ranks).backward()
            with torch.no_grad():
                for part, weight in zip(model.parameters(), whole.parameters(), strict=True):
                    assert (
                        part.grad.full_tensor() - weight.grad
                    ).norm() < 0.03 * weight.grad.norm()
                    weight.copy_(part.add_(part.grad, alpha=0.003).full_tensor())
                    part.grad = weight.grad = None

    on_each_rank(work)


@pytest.mark.parametrize("scheme", ["plain", "mixed"])
def test_the_default_mode_has_the_unsharded_models_bits(device, on_each_rank, scheme):
    def work(rank, _):
        whole = small_model("llama", device)
        model = copy.deepcopy(whole)
        for weight in model.parameters() if scheme == "mixed" else ():
            weight.data = weight.data.float()
        models, (tokens, _) = (
            (accelerate(shard(model, scheme)), accelerate(whole)),
            batch(rank, device),
        )
        for _ in range(2):
            ours, theirs = (
                generate_with_logits(x, tokens, max_new_tokens=3 + rank) for x in models
            )
            assert last_run(model).tier == "fused"
            assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))

    on_each_rank(work)
