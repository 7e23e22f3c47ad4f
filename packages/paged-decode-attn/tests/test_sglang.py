"""SGLang's real model runner on our back end. `tools/run.py engine sglang` installs it and runs these."""

import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from kernel_testing import assert_same_bits, engines
from kernel_testing.engines import MOST_ERROR, MOST_FP8_ERROR, engine_environment, engine_model
from kernel_testing.inputs.paged import assert_attention_close, make_paged_inputs
from kernel_testing.inputs.pretrained import PROMPT, load_smollm
from paged_decode_attn import paged_decode_attention
from paged_decode_attn._engines.steps import Step

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
SMALL_ENGINE = {"context_length": 256, "max_total_tokens": 1024, "max_running_requests": 4}


def serve(model, folder, device, *, rounds=None, ranks=1, drops_last_key=False, **options):
    options = {**SMALL_ENGINE, **options}
    job = {"ranks": ranks, "drops_last_key": drops_last_key}
    error, report = engines.serve("sglang", model, folder, device, options, rounds, **job)
    assert device.type == "cpu" or {"DECODE", "TARGET_VERIFY"} & set(report["replayed"])
    return error, report


@pytest.mark.parametrize("page_size", [pytest.param(1, marks=pytest.mark.slow), 16])
def test_radix_hits_with_no_gathered_table(device, tmp_path, page_size):
    error, report = serve(engine_model("llama"), tmp_path, device, page_size=page_size)
    assert error < MOST_ERROR
    assert report["cached"] >= 48
    assert report["seen"]["table_rows"] == report["seen"]["calls"]


@pytest.mark.slow
def test_a_planted_off_by_one_fails(device, tmp_path):
    assert serve(engine_model("llama"), tmp_path, device, drops_last_key=True)[0] > MOST_FP8_ERROR


@pytest.mark.slow
def test_smollm(device, tmp_path):
    model, tokenizer = load_smollm()
    error, _ = serve(model, tmp_path, device, rounds=[[tokenizer(PROMPT).input_ids[:12]]])
    assert error < MOST_ERROR


@pytest.mark.parametrize(
    ("kind", "options", "seen"),
    [
        pytest.param("gemma2", {}, ["window", "capped"], id="window and softcap"),
        pytest.param(
            "granite_swa", {}, ["sinks", "overlapping_rows"], id="sinks and a window pool"
        ),
        pytest.param("deepseek_v3", {}, ["latent"], id="MLA"),
        pytest.param("llama", {"kv_cache_dtype": "fp8_e4m3"}, ["fp8"], id="FP8"),
    ],
)
@pytest.mark.slow
def test_options(device, tmp_path, kind, options, seen):
    error, report = serve(engine_model(kind), tmp_path, device, **options)
    assert error < (MOST_FP8_ERROR if options else MOST_ERROR)
    assert set(seen) <= set(report["seen"])


@pytest.mark.slow
def test_a_long_prompts_queries_are_fp8_on_hopper(device, tmp_path):
    rounds = [[list(range(1, 150))]]
    error, report = serve(
        engine_model("llama"), tmp_path, device, rounds=rounds, kv_cache_dtype="fp8_e4m3"
    )
    on_hopper = device.type == "cpu" or torch.cuda.get_device_capability() == (9, 0)
    assert error < MOST_FP8_ERROR
    assert (0 < report["seen"].get("fp8_query", 0) < report["seen"]["calls"]) == on_hopper


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "granite_swa", "deepseek_v3"])
def test_the_deterministic_mode_reaches_every_call(device, tmp_path, kind):
    error, report = serve(engine_model(kind), tmp_path, device, enable_deterministic_inference=True)
    assert error < MOST_ERROR
    assert report["seen"]["batch_invariant"] == report["seen"]["calls"]
    assert report["keeps_radix_cache"]


@pytest.mark.slow
def test_verification_of_a_tree(device, tmp_path):
    draft = {
        **{"speculative_algorithm": "EAGLE", "speculative_draft_attention_backend": "triton"},
        **{"speculative_num_steps": 3, "speculative_eagle_topk": 2},
        **{
            "speculative_num_draft_tokens": 6,
            "speculative_draft_model_path": str(tmp_path / "model"),
        },
    }
    rounds = [[[7], list(range(1, 40))]]
    error, report = serve(engine_model("llama"), tmp_path, device, rounds=rounds, **draft)
    assert error < MOST_ERROR
    assert len(report["rows"]) == 12
    assert "tree_mask" in report["seen"]


@pytest.mark.slow
def test_two_ranks(device, tmp_path):
    if device.type != "cpu":
        pytest.skip("two ranks would need two cards")
    assert serve(engine_model("llama"), tmp_path, device, ranks=2)[0] < MOST_ERROR


@pytest.mark.slow
def test_fp32_is_refused_at_the_start(device, tmp_path):
    with pytest.raises(RuntimeError, match=r"does not serve --dtype torch\.float32"):
        serve(engine_model("llama"), tmp_path, device, dtype="float32")


def test_the_plug_in_loads_nothing_until_it_is_chosen(device, tmp_path):
    program = (
        "import sys, kernel_testing.engines.absent as absent; absent.load_sglang_plugins();"
        "from sglang.srt.arg_groups.choices import ATTENTION_BACKEND_CHOICES as names;"
        "print(names[-1], [m for m in sys.modules if '_engines.sglang' in m or "
        "m.startswith('paged_decode_attn') and 'kernels' in m])"
    )
    environment = engine_environment(tmp_path, device.type)
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.splitlines()[-1] == "paged_decode_attn []"


# From here on, our code meets SGLang's layers with no engine running.


@pytest.fixture(scope="module")
def radix():
    from kernel_testing.engines.absent import load_sglang_plugins

    load_sglang_plugins()
    return importlib.import_module("sglang.srt.layers.radix_attention")


@pytest.mark.parametrize("kind", ["DECODER", "DECODER_BIDIRECTIONAL", "ENCODER_ONLY"])
@pytest.mark.parametrize("side", [-1, 4])
def test_each_kind_of_layer_sees_its_keys(device, radix, kind, side):
    from paged_decode_attn._engines.sglang.backend import _attend

    layer = radix.RadixAttention(
        2, 32, 0.2, 2, 0, sliding_window_size=side, attn_type=radix.AttentionType[kind]
    )
    query, keys, values = torch.randn(3, 20, 2, 32, device=device).bfloat16()
    places, bounds = torch.arange(20, device=device), torch.tensor([0, 20], device=device)
    step = Step(places[None], bounds[1:], bounds)
    out = _attend(layer, query, step, key_cache=keys[:, None], value_cache=values[:, None])
    ahead = places - places[:, None]
    seen = (ahead.abs() <= (side if side > 0 else 20)) & ((ahead <= 0) | (kind != "DECODER"))
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.double().transpose(0, 1) for x in (query, keys, values)), seen, scale=0.2
    )
    assert_attention_close(out, exact.transpose(0, 1))


def test_a_window_pools_table_keeps_the_order_of_sums(device, radix):
    from paged_decode_attn._engines.sglang.metadata import _last_keys

    shape = {"heads": 2, "kv_heads": 1, "head_dim": 32, "page_size": 1, "tokens": 3}
    query, keys, values, table, lengths = make_paged_inputs([700, 9, 290], device, **shape).tensors
    whole = Step(table, lengths, table_rows=torch.arange(3, device=device))
    recent = _last_keys(whole, 100 + 3, lambda slots: len(keys) - 1 - slots)
    options = {"window": 101, "batch_invariant": True, "return_lse": True}
    expected = paged_decode_attention(query, keys, values, **whole._asdict(), **options)
    found = paged_decode_attention(
        query, keys.flip(0), values.flip(0), **recent._asdict(), **options
    )
    for pair in zip(found, expected, strict=True):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prefill_aware_swa", True),
        ("window_anchor_at_start", True),
        ("is_cross_attention", True),
        ("logit_capping_method", "clamp"),
        ("out_dtype", torch.float32),
        ("xai_temperature_len", 8),
    ],
)
def test_other_attention_is_refused_at_the_start(radix, monkeypatch, name, value):
    from paged_decode_attn._engines.sglang import support

    settings = SimpleNamespace(dllm=SimpleNamespace(dllm_algorithm=None))
    monkeypatch.setattr(support, "get_exec", lambda: settings)
    monkeypatch.setattr(
        support, "get_parallel", lambda: SimpleNamespace(attn_dcp_size=1, attn_cp_size=1)
    )
    layer = radix.RadixAttention(2, 32, 0.2, 2, 0)
    runner = SimpleNamespace(
        model=torch.nn.Sequential(layer), spec_algorithm=SimpleNamespace(name="NONE"), is_draft_worker=False,
        kv_cache_dtype_str="auto", runner_ids=SimpleNamespace(is_translating=False), prefill_aware_swa=False,
        model_config=SimpleNamespace(
            dtype=torch.bfloat16, is_encoder_decoder=False, attention_chunk_size=None,
            hf_config=engine_model("llama").config,
        ),
    )  # fmt: skip
    support.require_served(runner, 1)
    setattr(layer if hasattr(layer, name) else runner, name, value)
    with pytest.raises(ValueError, match=name):
        support.require_served(runner, 1)


@pytest.mark.parametrize("name", ["bidir_blocks", "multi_item_delimiter_indices"])
def test_a_step_with_another_mask_is_refused(radix, name):
    from paged_decode_attn._engines.sglang.metadata import describe

    with pytest.raises(ValueError, match=f"a step with {name}"):
        describe(None, SimpleNamespace(**{name: [(0, 4)]}), None, None, 1)
