"""The real vLLM on our back end. `tools/run.py engine vllm` installs it and runs these."""

import dataclasses
import importlib.metadata
import importlib.util
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from kernel_testing import engines
from kernel_testing.engines import MOST_ERROR, MOST_FP8_ERROR, engine_environment, engine_model
from kernel_testing.inputs.paged import assert_attention_close
from kernel_testing.inputs.pretrained import PROMPT, load_smollm

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
SMALL_ENGINE = {
    **{"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 16},
    **{"kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.05},
}


def skip_if_old(reason):
    if tuple(map(int, importlib.metadata.version("vllm").split(".")[:2])) < (0, 35):
        pytest.skip(f"this vLLM {reason}")


def serve(model, folder, device, *, rounds=None, ranks=1, drops_last_key=False, **options):
    """Prompts come in chunks, beside other rows' decode steps."""
    job = {"ranks": ranks, "drops_last_key": drops_last_key}
    return engines.serve("vllm", model, folder, device, {**SMALL_ENGINE, **options}, rounds, **job)


def draft_of(folder, tokens):
    """The model drafts for itself."""
    draft = {"method": "draft_model", "model": str(folder / "model"), "attention_backend": "CUSTOM"}
    return {**draft, "num_speculative_tokens": tokens}


def test_chunks_and_prefix_hits(device, tmp_path):
    error, report = serve(engine_model("llama"), tmp_path, device)
    assert error < MOST_ERROR
    assert report["cached"] >= 48


@pytest.mark.slow
def test_a_planted_off_by_one_fails(device, tmp_path):
    assert serve(engine_model("llama"), tmp_path, device, drops_last_key=True)[0] > MOST_FP8_ERROR


@pytest.mark.slow
def test_smollm(device, tmp_path):
    model, tokenizer = load_smollm()
    rounds = [[tokenizer(PROMPT).input_ids[:12]]]
    error, _ = serve(model, tmp_path, device, rounds=rounds, max_num_seqs=1, max_model_len=64)
    assert error < MOST_ERROR


@pytest.mark.parametrize(
    ("kind", "seen"),
    [
        pytest.param("gemma2", ["window", "capped"], id="window and softcap"),
        pytest.param("bloom", ["alibi_slopes"], id="ALiBi"),
        pytest.param("granite_swa", ["sinks"], id="sinks"),
        pytest.param("gemma4_text", ["window"], id="shared keys"),
        pytest.param("deepseek_v3", ["latent"], id="MLA"),
    ],
)
@pytest.mark.slow
def test_options(device, tmp_path, kind, seen):
    if kind in ("granite_swa", "gemma4_text"):
        skip_if_old("does not load the model whole")
    if kind == "deepseek_v3" and device.type == "cpu":
        skip_if_old("has no MLA prefill for a CPU")
    error, report = serve(engine_model(kind), tmp_path, device)
    assert error < MOST_ERROR
    assert set(seen) <= set(report["seen"])


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "head_dim"), [("llama", 128), ("gemma2", 32)])
def test_nvfp4(device, tmp_path, kind, head_dim):
    error, report = serve(
        engine_model(kind, head_dim=head_dim), tmp_path, device, kv_cache_dtype="nvfp4"
    )
    assert error < MOST_ERROR
    assert report["seen"]["key_scales"] == report["seen"]["calls"]


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [False, True])
def test_queries_are_fp8_only_where_the_dots_can_be(device, tmp_path, monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", str(int(invariant)))
    error, report = serve(engine_model("llama"), tmp_path, device, kv_cache_dtype="fp8")
    on_hopper = device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert error < MOST_FP8_ERROR
    assert "k_scale" in report["seen"]
    assert ("fp8_query" in report["seen"]) == (on_hopper and not invariant)


@pytest.mark.slow
def test_speculative_decoding(device, tmp_path):
    if device.type == "cpu":
        skip_if_old("has a sampler that fails in the interpreter")
    draft = draft_of(tmp_path, 2)
    assert serve(engine_model("llama"), tmp_path, device, speculative_config=draft)[0] < MOST_ERROR


@pytest.mark.parametrize("context_ranks", [1, 2])
@pytest.mark.slow
def test_two_ranks(device, tmp_path, context_ranks):
    if device.type != "cpu":
        pytest.skip("two ranks would need two cards")
    model = engine_model("llama", num_key_value_heads=1)
    error, report = serve(
        model, tmp_path, device, ranks=2, decode_context_parallel_size=context_ranks
    )
    assert error < MOST_ERROR
    assert ("lse" in report["seen"]) == (context_ranks > 1)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY"])
def test_graphs(device, tmp_path, mode):
    graphs = {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 2, 4, 16, 48]}
    assert serve(engine_model("llama"), tmp_path, device, compilation_config=graphs)[0] < MOST_ERROR


@pytest.mark.slow
def test_timing_runs_each_load_in_each_engine(device):
    if device.type == "cpu":
        skip_if_old("has a sampler that fails in the interpreter")
    loads = [engines.Load([[5, 6, 7], [8]], [1, 3]), engines.Load([[5, 6, 7]], [2], 1.0, True)]
    options = {**SMALL_ENGINE, "attention_backend": "CUSTOM", "disable_log_stats": False}
    trial = engines.Trial(engine_model("llama").config, loads, options, loads[:1])
    first, second = engines.time_vllms([trial, trial._replace(own_process=True)], device.type)
    assert [0 < wait < seconds for seconds, wait in first + second] == [True] * 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_the_invariant_mode_reaches_every_call(device, tmp_path, monkeypatch, kind):
    if kind == "deepseek_v3" and device.type == "cpu":
        skip_if_old("has no MLA prefill for a CPU")
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    error, report = serve(engine_model(kind), tmp_path, device)
    assert error < MOST_ERROR
    assert report["seen"]["batch_invariant"] == report["seen"]["calls"]
    assert (report["cached"] > 0) == (kind == "llama")


@pytest.mark.gpu
@pytest.mark.parametrize("drafts", [0, 2])
def test_invariant_log_probabilities_are_equal(device, tmp_path, monkeypatch, drafts):
    """Alone, in a random batch, after a prefix hit, and scored as a prompt."""
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model = engine_model("llama", head_dim=128, max_position_embeddings=4096)
    own, *others = (random.choices(range(1, 300), k=n) for n in (2030, 1, 77, 1234, 3000))
    rounds = [[own], [], [*others[:3], own, others[3]], [own]]
    options = {**SMALL_ENGINE, "max_model_len": 4096, "max_num_batched_tokens": 700}
    options.update(max_num_seqs=8, kv_cache_memory_bytes=1 << 27)
    if drafts:
        options["speculative_config"] = draft_of(tmp_path, drafts)
    error, report = engines.serve(
        "vllm", model, tmp_path, device, options, rounds, new_tokens=40, rescores=True
    )
    assert error < MOST_ERROR and report["cached"] >= 2000
    alone, in_batch, after_hit = (row for row in report["rows"] if row["prompt"] == own)
    assert alone == in_batch == after_hit
    for row in report["rows"]:
        assert row["as_prompt"] == row["log_probabilities"]


def test_the_plug_in_loads_nothing_until_it_is_chosen(device, tmp_path):
    program = (
        "import sys, vllm.plugins; vllm.plugins.load_general_plugins();"
        "from vllm.v1.attention.backends.registry import AttentionBackendEnum as names;"
        "print(names.CUSTOM.get_path(), [m for m in sys.modules if '_engines.vllm' in m or "
        "m.startswith('paged_decode_attn') and 'kernels' in m])"
    )
    environment = engine_environment(tmp_path, device.type)
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.splitlines()[-1] == "paged_decode_attn._engines.vllm.Backend []"


# From here on, our classes meet vLLM's with no engine running.


@pytest.fixture
def config(monkeypatch):
    from vllm.config import CUDAGraphMode

    from paged_decode_attn._engines.vllm import backend, latent

    config = SimpleNamespace(
        model_config=SimpleNamespace(rswa_window=None),
        scheduler_config=SimpleNamespace(max_num_seqs=1),
        parallel_config=SimpleNamespace(decode_context_parallel_size=1),
        compilation_config=SimpleNamespace(cudagraph_mode=CUDAGraphMode.NONE),
        speculative_config=None,
    )
    for module in (backend, latent):
        monkeypatch.setattr(module, "get_current_vllm_config", lambda: config)
    return config


def make_layer(device):
    from paged_decode_attn._engines.vllm.backend import PagedImpl

    cache = torch.zeros(2, 1, 16, 64, dtype=torch.bfloat16, device=device)
    return SimpleNamespace(impl=PagedImpl(2, 32, 0.2, 1, None, None, "auto"), kv_cache=cache)


def make_builder(config, device):
    from paged_decode_attn._engines.vllm.metadata import Builder

    return Builder(None, ["layer"], config, device)


def make_step(device, kind=None, **fields):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    bounds, ones = torch.tensor([0, 1], device=device), torch.ones(1, device=device).int()
    return (kind or CommonAttentionMetadata)(
        bounds, bounds.cpu(), ones.clone(), 1, 1, 1, 16, ones[None], ones * 16, **fields
    )


def test_a_cache_goes_when_vllm_lets_go_of_it(config, device):
    from vllm.v1.worker import utils

    layer, new = make_layer(device), torch.ones(1, 1, 32, dtype=torch.bfloat16, device=device)
    layer.impl.do_kv_cache_update(layer, new, new, layer.kv_cache, make_step(device).slot_mapping)
    assert layer.kv_cache[1, 0, 0].all()
    memory = StorageWeakRef(layer.kv_cache.untyped_storage())
    if hasattr(utils, "clear_layer_kv_caches"):
        utils.clear_layer_kv_caches([layer])
    else:
        layer.kv_cache = torch.tensor([])
    assert memory.expired()


def test_one_build_serves_every_step_of_a_draft(config, device):
    layer, builder, step = make_layer(device), make_builder(config, device), make_step(device)
    layer.kv_cache.normal_()
    query = torch.randn(1, 2, 32, device=device).bfloat16()
    metadata = builder.build(0, step)
    assert builder.supports_draft_decode_metadata_update
    for length in (2, 3):
        step.seq_lens += 1
        builder.update_draft_decode_metadata(metadata)
        out = layer.impl.forward(
            layer, query, None, None, layer.kv_cache, metadata, torch.empty_like(query)
        )
        keys, values = layer.kv_cache[1, 0, :length].double().chunk(2, -1)
        assert_attention_close(out, (query.double() @ keys.T * 0.2).softmax(-1) @ values)


@pytest.mark.parametrize(
    "fields",
    [{"rswa_prefix_lens": torch.ones(1)}, {"mm_req_doc_ranges": {0: [(0, 4)]}}, {"new_mask": 1}],
    ids=lambda fields: next(iter(fields)),
)
def test_a_step_with_another_mask_is_refused(config, device, fields):
    later = dataclasses.make_dataclass(
        "Later", [("new_mask", object, None)], bases=(type(make_step(device)),)
    )
    builder = make_builder(config, device)
    assert builder.build(0, make_step(device, later, mm_req_doc_ranges={0: []})).causal
    with pytest.raises(ValueError, match=f"a step with {next(iter(fields))}"):
        builder.build(0, make_step(device, later, **fields))


def test_the_invariant_mode_refuses_context_parallelism(config, device, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    make_layer(device)
    config.parallel_config.decode_context_parallel_size = 2
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT and context parallelism"):
        make_layer(device)


def test_a_window_that_keeps_the_prompt_is_refused(config, device):
    config.model_config.rswa_window = 128
    with pytest.raises(ValueError, match="a layer with rswa_window"):
        make_layer(device)


@pytest.mark.parametrize("name", ["alibi_slopes", "sliding_window", "logits_soft_cap"])
def test_mla_refuses_what_its_base_class_would_forget(config, name):
    from paged_decode_attn._engines.vllm.latent import LatentImpl

    given = {**dict.fromkeys(("alibi_slopes", "sliding_window", "logits_soft_cap")), name: 8}
    with pytest.raises(ValueError, match=f"a layer with {name}"):
        LatentImpl(attn_type="decoder", **given)
