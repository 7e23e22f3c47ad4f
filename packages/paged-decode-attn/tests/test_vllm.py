"""The real vLLM on our back end. `tools/run.py engine vllm` installs it and runs these."""

import importlib.metadata
import importlib.util
import subprocess
import sys

import pytest

from kernel_testing import engines
from kernel_testing.engines import MOST_ERROR, MOST_FP8_ERROR, engine_environment, engine_model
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


def test_chunks_and_prefix_hits(device, tmp_path):
    error, report = serve(engine_model("llama"), tmp_path, device)
    assert error < MOST_ERROR
    assert report["cached"] >= 48


def test_a_planted_off_by_one_fails(device, tmp_path):
    assert serve(engine_model("llama"), tmp_path, device, drops_last_key=True)[0] > MOST_FP8_ERROR


def test_smollm(device, tmp_path):
    model, tokenizer = load_smollm()
    rounds = [[tokenizer(PROMPT).input_ids[:12]]]
    error, _ = serve(model, tmp_path, device, rounds=rounds, max_num_seqs=1, max_model_len=64)
    assert error < MOST_ERROR


@pytest.mark.parametrize(
    ("kind", "options", "seen"),
    [
        pytest.param("gemma2", {}, ["window", "capped"], id="window and softcap"),
        pytest.param("bloom", {}, ["alibi_slopes"], id="ALiBi"),
        pytest.param("granite_swa", {}, ["sinks"], id="sinks"),
        pytest.param("gemma4_text", {}, ["window"], id="shared keys"),
        pytest.param("deepseek_v3", {}, ["latent"], id="MLA"),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, ["k_scale"], id="FP8"),
    ],
)
def test_options(device, tmp_path, kind, options, seen):
    if kind in ("granite_swa", "gemma4_text"):
        skip_if_old("does not load the model whole")
    if kind == "deepseek_v3" and device.type == "cpu":
        skip_if_old("has no MLA prefill for a CPU")
    error, report = serve(engine_model(kind), tmp_path, device, **options)
    assert error < (MOST_FP8_ERROR if options else MOST_ERROR)
    assert set(seen) <= set(report["seen"])


def test_speculative_decoding(device, tmp_path):
    if device.type == "cpu":
        skip_if_old("has a sampler that fails in the interpreter")
    draft = {"method": "draft_model", "model": str(tmp_path / "model"), "num_speculative_tokens": 2}
    draft["attention_backend"] = "CUSTOM"
    assert serve(engine_model("llama"), tmp_path, device, speculative_config=draft)[0] < MOST_ERROR


@pytest.mark.parametrize("context_ranks", [1, 2])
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


def test_timing_runs_each_load(device):
    if device.type == "cpu":
        skip_if_old("has a sampler that fails in the interpreter")
    loads = [engines.Load([[5, 6, 7], [8]], [1, 3]), engines.Load([[5, 6, 7]], [2], 1.0, True)]
    options = {**SMALL_ENGINE, "attention_backend": "CUSTOM", "disable_log_stats": False}
    timings = engines.time_vllm(engine_model("llama").config, loads, device.type, **options)
    assert [0 < wait < seconds for seconds, wait in timings] == [True, True]


def test_batch_invariance_is_refused_at_the_start(device, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(RuntimeError, match="batch invariance not supported"):
        serve(engine_model("llama"), tmp_path, device)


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
