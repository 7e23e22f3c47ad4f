"""The real vLLM on our back end. `tools/run.py engine vllm` installs it and runs these."""

import importlib.util
import random
import subprocess
import sys

import pytest

from kernel_testing.engines import Job, log_probability_error, run_engine
from kernel_testing.engines.jobs import engine_environment
from kernel_testing.inputs.pretrained import PROMPT, load_smollm

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
MOST_ERROR, MOST_FP8_ERROR = 0.03, 0.15  # in log-probability; a dropped key costs over 0.3
OURS = ("paged_attention", "combine_pieces", "write_agenda", "join_tasks", "hopper_attention")
DEEPSEEK = {
    **{"kv_lora_rank": 256, "q_lora_rank": 32, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
    **{"v_head_dim": 128, "num_key_value_heads": 4, "head_dim": 64, "first_k_dense_replace": 2},
}
SHARED_KEYS = {
    **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 16},
    **{"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32},
    **{"hidden_size_per_layer_input": 0},
}
SINKS = {
    **{"mlp_layer_types": ["dense"] * 2, "head_dim": 32, "num_key_value_heads": 2},
}


def small(kind, **changes):
    from kernel_testing.inputs.models import small_model

    return small_model(kind, "cpu", max_position_embeddings=512, **changes)


def serve(model, folder, device, *, rounds=None, ranks=1, drops_last_key=False, **options):
    """Prompts come in chunks, beside other rows' decode steps. The last one hits the prefix cache."""
    model.save_pretrained(folder / "model")
    prompts = [random.choices(range(1, 300), k=length) for length in (1, 17, 70)]
    settings = {
        **{"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 48, "block_size": 16},
        **{"kv_cache_memory_bytes": 1 << 24, "gpu_memory_utilization": 0.05, **options},
    }
    rounds = rounds or [prompts, [[*prompts[2][:50], 5, 6, 5, 6, 5]]]
    job = Job(str(folder / "model"), rounds, 5, device.type, settings, ranks, drops_last_key)
    report = run_engine("vllm", job, folder)
    assert report["seen"]["calls"]
    assert not [name for name in report["compiled"] if name in OURS], "it compiled while serving"
    return log_probability_error(model, report["rows"]), report


def test_chunks_and_prefix_hits(device, tmp_path):
    error, report = serve(small("llama"), tmp_path, device)
    assert error < MOST_ERROR
    assert report["cached"] >= 48


def test_a_planted_off_by_one_fails(device, tmp_path):
    assert serve(small("llama"), tmp_path, device, drops_last_key=True)[0] > MOST_FP8_ERROR


def test_smollm(device, tmp_path):
    model, tokenizer = load_smollm()
    rounds = [[tokenizer(PROMPT).input_ids[:12]]]
    error, _ = serve(model, tmp_path, device, rounds=rounds, max_num_seqs=1, max_model_len=64)
    assert error < MOST_FP8_ERROR  # this model's outliers cost bf16 more


@pytest.mark.parametrize(
    ("kind", "changes", "options", "seen"),
    [
        pytest.param("gemma2", {}, {}, ["window", "capped"], id="window and softcap"),
        pytest.param("bloom", {"head_dim": None}, {}, ["alibi_slopes"], id="ALiBi"),
        pytest.param("mimo_v2_flash", SINKS, {}, ["sinks"], id="sinks"),
        pytest.param("gemma4_text", SHARED_KEYS, {}, ["window"], id="shared keys"),
        pytest.param("deepseek_v3", DEEPSEEK, {}, ["latent"], id="MLA"),
        pytest.param("llama", {}, {"kv_cache_dtype": "fp8"}, ["k_scale"], id="FP8"),
    ],
)
def test_options(device, tmp_path, kind, changes, options, seen):
    error, report = serve(small(kind, **changes), tmp_path, device, **options)
    assert error < (MOST_FP8_ERROR if options else MOST_ERROR)
    assert set(seen) <= set(report["seen"])


def test_speculative_decoding(device, tmp_path):
    draft = {"method": "draft_model", "model": str(tmp_path / "model"), "num_speculative_tokens": 2}
    draft["attention_backend"] = "CUSTOM"
    assert serve(small("llama"), tmp_path, device, speculative_config=draft)[0] < MOST_ERROR


@pytest.mark.parametrize("context_ranks", [1, 2])
def test_two_ranks(device, tmp_path, context_ranks):
    if device.type != "cpu":
        pytest.skip("two ranks would need two cards")
    model = small("llama", num_key_value_heads=1)
    error, report = serve(
        model, tmp_path, device, ranks=2, decode_context_parallel_size=context_ranks
    )
    assert error < MOST_ERROR
    assert ("lse" in report["seen"]) == (context_ranks > 1)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["FULL", "FULL_DECODE_ONLY"])
def test_graphs(device, tmp_path, mode):
    graphs = {"mode": 0, "cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 2, 4, 16, 48]}
    assert serve(small("llama"), tmp_path, device, compilation_config=graphs)[0] < MOST_ERROR


def test_batch_invariance_is_refused_at_the_start(device, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(RuntimeError, match="batch invariance not supported"):
        serve(small("llama"), tmp_path, device)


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
