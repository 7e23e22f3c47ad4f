"""`accelerate` inside a real program: conversations, threads, changes to the model, and memory."""

import copy
import gc
import pickle
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bf16_fused_decode import accelerate, last_run, restore, verify
from bf16_fused_decode._engine import runner
from bf16_fused_decode._runtime import internals
from kernel_testing import assert_same_bits

transformers = pytest.importorskip("transformers")
from kernel_testing.inputs.models import (  # noqa: E402
    cache_of,
    generate_eagerly,
    generate_with_logits,
    small_model,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:these ops run eagerly"),
    pytest.mark.filterwarnings("error:generate runs unaccelerated"),
    pytest.mark.usefixtures("_exact_ops"),
]


def words(device, rows=1, length=9):
    return torch.randint(1, 300, (rows, length), device=device)


def assert_same_logits(ours, theirs):
    assert_same_bits(torch.stack(ours.logits), torch.stack(theirs.logits))


def assert_promise(model, tokens, **options):
    ours = generate_with_logits(model, tokens, max_new_tokens=3, **options)
    theirs = generate_eagerly(model, tokens, last_run(model).cache_length, max_new_tokens=3)
    assert_same_logits(ours, theirs)


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    vocabulary = {
        chr(0x4E00 + n) if n > 26 else " abcdefghijklmnopqrstuvwxyz"[n]: n for n in range(304)
    }
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    letters.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters, pad_token=" ", bos_token="a"
    )


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_one_token_leaves_the_callers_cache_at_its_own_length(device, kind):
    model = accelerate(small_model("llama", device))
    model.generate(words(device, length=5), max_new_tokens=5)
    static = kind == "static"
    cache = transformers.StaticCache(model.config, 256) if static else transformers.DynamicCache()
    model.generate(words(device, length=20), max_new_tokens=1, past_key_values=cache)
    assert int(cache.get_seq_length()) == 20


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_returned_cache_carries_a_chat_of_any_length(device, family):
    model, text, cache = accelerate(small_model(family, device)), words(device), None
    for turn in (4, 250, 7):
        untouched = restore(copy.deepcopy(model))
        expected = generate_with_logits(
            untouched, text, max_new_tokens=1, past_key_values=copy.deepcopy(cache)
        )
        result = generate_with_logits(model, text, max_new_tokens=6, past_key_values=cache)
        assert cache is None or cache_of(result) is cache
        cache = cache_of(result)
        assert type(cache) is type(cache_of(expected))
        assert cache.get_seq_length() == result.sequences.shape[1] - 1
        assert (result.logits[0] - expected.logits[0]).norm() < 0.03 * expected.logits[0].norm()
        text = torch.cat([result.sequences, words(device, length=turn)], 1)
    assert last_run(model).cache_length == 512


def test_prompt_past_a_static_cache_is_refused_before_it_is_written(device):
    model = accelerate(small_model("llama", device))
    cache = transformers.StaticCache(model.config, 8)
    with pytest.raises(ValueError, match="static cache is full at 8"):
        model.generate(words(device), max_new_tokens=2, past_key_values=cache)
    assert int(cache.get_seq_length()) == 0


def test_forward_pass_in_another_thread_sees_the_untouched_model(device):
    model, tokens, seen = accelerate(small_model("llama", device)), words(device), []
    forward = torch.no_grad()(lambda: model(tokens).logits)
    expected, attributes = forward(), set(vars(model))

    def meanwhile(_, scores):
        with ThreadPoolExecutor(1) as thread:
            seen.append(thread.submit(forward).result())
        assert (model.config._attn_implementation, set(vars(model))) == ("sdpa", attributes)
        return scores

    model.generate(tokens, max_new_tokens=3, logits_processor=[meanwhile])
    assert_same_bits(torch.stack(seen), expected.expand(3, -1, -1, -1))


def change_eps(model):
    model.model.norm.variance_epsilon = random.uniform(0.5, 2)


def change_activation(model):
    model.model.layers[0].mlp.act_fn = random.choice([torch.nn.ReLU, torch.nn.Tanh])()


def change_scaling(model):
    model.model.layers[1].self_attn.scaling = random.uniform(0.4, 0.8)


def change_rope(model):
    model.model.rotary_emb.inv_freq = model.model.rotary_emb.inv_freq * 0.5


def change_layers(model):
    model.model.layers[0].mlp, model.model.layers[1].mlp = (
        model.model.layers[n].mlp for n in (1, 0)
    )


def change_weight(model):
    model.lm_head.weight.data.mul_(-1)


CHANGES = [change_eps, change_activation, change_scaling, change_rope, change_layers, change_weight]


@pytest.mark.parametrize("change", CHANGES)
def test_whatever_a_graph_bakes_in_is_watched(device, change):
    model, tokens = accelerate(small_model("llama", device)), words(device)
    assert_promise(model, tokens)
    change(model)
    assert_promise(model, tokens)


def test_unchanged_model_keeps_its_graph(device, captures):
    model = accelerate(small_model("gemma2", device))
    assert_promise(model, words(device))
    captures.clear()
    for _ in range(3):
        assert_promise(model, words(device))
    assert not captures


def test_generate_within_generate(device):
    model, tokens, inner = accelerate(small_model("llama", device)), words(device), []
    untouched = restore(copy.deepcopy(model))

    def nested(_, scores):
        inner.append(model.generate(tokens, max_new_tokens=2))
        return scores

    assert_promise(model, tokens, logits_processor=[nested])
    assert all(
        torch.equal(result, untouched.generate(tokens, max_new_tokens=2)) for result in inner
    )
    with pytest.warns(UserWarning, match="assisted generation"):
        assisted = model.generate(tokens, max_new_tokens=4, assistant_model=model)
    assert torch.equal(
        assisted, untouched.generate(tokens, max_new_tokens=4, assistant_model=untouched)
    )


def test_token_healing_and_stop_strings(device):
    model, tokens = accelerate(small_model("llama", device)), words(device)
    untouched, given = (
        restore(copy.deepcopy(model)),
        {"tokenizer": tokenizer(), "max_new_tokens": 8},
    )
    with pytest.warns(UserWarning, match="token_healing"):
        healed = model.generate(tokens, token_healing=True, **given)
    assert torch.equal(healed, untouched.generate(tokens, token_healing=True, **given))
    whole = model.generate(tokens, **given)
    model.generation_config.stop_strings = [given["tokenizer"].decode(whole[0, -6:-4])]
    stopped = model.generate(tokens, **given)
    assert stopped.shape[1] <= whole.shape[1] - 4
    assert torch.equal(stopped, whole[:, : stopped.shape[1]])


def test_users_own_prepare_inputs_runs_at_every_step_and_stays(device):
    model, calls = accelerate(small_model("llama", device)), []
    usual = model.prepare_inputs_for_generation

    def own(*arguments, **keywords):
        calls.append(1)
        return usual(*arguments, **keywords)

    model.prepare_inputs_for_generation = own
    with pytest.warns(UserWarning, match="replaced prepare_inputs_for_generation"):
        model.generate(words(device), max_new_tokens=4)
    assert (len(calls), model.prepare_inputs_for_generation) == (4, own)


def compiled(model, _):
    return torch.compile(model)


def data_parallel(model, folder):
    store = torch.distributed.FileStore(str(folder / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    return torch.nn.parallel.DistributedDataParallel(model)


@pytest.mark.parametrize("wrap", [compiled, data_parallel])
def test_wrappers_are_unwrapped(device, tmp_path, monkeypatch, wrap):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = small_model("llama", device)
    try:
        wrapper = wrap(model, tmp_path)
        assert accelerate(wrapper) is wrapper
        assert_promise(model, words(device))
        assert last_run(wrapper).cache_length == 256
        assert verify(wrapper, steps=1)
        assert last_run(restore(wrapper)) is last_run(model) is None
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def test_gradient_checkpointing_costs_no_speed_outside_training(device):
    model = small_model("llama", device)
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    assert_promise(accelerate(model), words(device))
    with pytest.warns(UserWarning, match="gradient checkpointing; call model.eval"):
        model.train().generate(words(device), max_new_tokens=1)


@pytest.mark.filterwarnings("error:these ops run eagerly")
@pytest.mark.parametrize("rows", [17, 129])
def test_many_rows_run_without_a_warning(device, rows):
    model = accelerate(small_model("llama", device))
    assert_promise(model, words(device, rows=rows, length=2))
    causes = {op.rpartition(": ")[2] for op in last_run(model).eager_ops}
    assert causes <= {  # cuBLAS has kernels of its own for tiny matrices
        "no order of summation gives cuBLAS's bits",
        "cuBLAS does not sum it in one chain",
    }


def test_embeddings_as_the_prompt(device):
    model, tokens = accelerate(small_model("qwen3", device)), words(device, rows=2)
    given = {"inputs_embeds": model.model.embed_tokens(tokens).detach(), "max_new_tokens": 4}
    given["attention_mask"] = torch.ones_like(tokens)
    options = {"output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(**given, **options)
    assert_same_logits(ours, generate_eagerly(model, tokens, 256, max_new_tokens=4))


def test_model_is_freed_at_once_and_generate_alone_still_works(device):
    tokens = words(device)
    model = accelerate(small_model("llama", device))
    expected, weight = model.generate(tokens, max_new_tokens=2), weakref.ref(model.lm_head.weight)
    assert torch.equal(copy.deepcopy(model).generate(tokens, max_new_tokens=2), expected)
    assert torch.equal(
        pickle.loads(pickle.dumps(model)).generate(tokens, max_new_tokens=2), expected
    )
    gc.collect()
    gc.disable()
    try:
        generate = model.generate
        del model
        assert torch.equal(generate(tokens, max_new_tokens=2), expected)
        del generate
        assert weight() is None
    finally:
        gc.enable()


def test_model_that_moves_takes_its_graphs_along(device):
    model = accelerate(small_model("llama", device))
    model.generate(words(device), max_new_tokens=2)
    graphs = weakref.ref(model._fused_decode._runners)
    model.to("cpu" if device.type == "cuda" else torch.float16)
    assert graphs() is None


@pytest.mark.gpu
def test_captures_leak_nothing(device):
    model, in_use = small_model("llama", device), []
    for rows in range(17, 22):  # more rows than `linear` takes, so that cuBLAS is in the graph
        accelerate(model).generate(words(device, rows), max_new_tokens=2)
        restore(model)
        gc.collect()
        in_use.append(torch.cuda.memory_allocated())
    assert in_use[-1] <= in_use[0]


@pytest.mark.gpu
def test_another_thread_draws_its_own_numbers_during_captures(device):
    if not internals.ENABLED and torch.__version__ < "2.12":
        pytest.skip("this torch's own graphs take over the default generator")
    model, prompts = accelerate(small_model("llama", device)), words(device, rows=4)
    drawn, done = [], threading.Event()

    def draw():
        while not done.is_set():
            drawn.append(torch.rand((), device=device).item())

    torch.manual_seed(5)
    with ThreadPoolExecutor(1) as thread:
        drawing = thread.submit(draw)
        try:
            for rows in range(1, 5):
                assert_promise(model, prompts[:rows])
        finally:
            done.set()
        drawing.result()
    torch.manual_seed(5)
    assert last_run(model).graphed and len(drawn) > 4
    assert drawn == torch.stack([torch.rand((), device=device) for _ in drawn]).tolist()


@pytest.mark.gpu
def test_calls_on_two_streams_keep_their_caches_apart(device):
    model, prompts = accelerate(small_model("llama", device)), words(device, rows=2).split(1)
    expected = cache_of(generate_with_logits(model, prompts[0], max_new_tokens=3))

    class Stalling:
        """Holds the first stream back between the last step and the copy of the cache."""

        put, end = (
            staticmethod(lambda _: None),
            staticmethod(lambda: torch.cuda._sleep(500_000_000)),
        )

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        first = generate_with_logits(model, prompts[0], max_new_tokens=3, streamer=Stalling())
    with torch.cuda.stream(torch.cuda.Stream()):
        generate_with_logits(model, prompts[1], max_new_tokens=3)
    torch.cuda.synchronize()
    for layer, wanted in zip(cache_of(first).layers, expected.layers, strict=True):
        assert_same_bits(layer.keys, wanted.keys)


@pytest.mark.gpu
def test_capture_is_not_collected_and_survives_a_full_allocator(device, monkeypatch):
    run, attempts = runner.logits_of, []

    def short_of_memory(*given):
        result = run(*given)
        if torch.cuda.is_current_stream_capturing():
            attempts.append(gc.isenabled())
            if len(attempts) == 1:
                raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(runner, "logits_of", short_of_memory)
    model = accelerate(small_model("llama", device))
    assert_promise(model, words(device))
    assert len(attempts) > 1 and not any(attempts)
    assert gc.isenabled() and last_run(model).graphed


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["fused", "own step"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_random_programs_against_an_untouched_twin(device, family, dtype):
    """Each conversation has our cache, and a static one that the twin fills."""
    untouched = small_model(family, device, dtype)
    model, text, ours, theirs = accelerate(copy.deepcopy(untouched)), None, None, None
    for _ in range(14):
        if random.random() < 0.25:
            change, seed = random.choice(CHANGES), random.random()
            for target in (model, untouched):
                random.seed(seed)
                change(target)
        if text is None or random.random() < 0.4:
            text = words(device, random.choice([1, 3]), random.choice([2, 9, 20]))
            text[0, : random.randrange(2)] = 0
            theirs = transformers.StaticCache(model.config, 256)
            ours = random.choice(
                [None, transformers.DynamicCache(config=model.config), copy.deepcopy(theirs)]
            )
        options = {"max_new_tokens": random.choice([1, 2, 9]), "suppress_tokens": [0]}
        options.update(
            random.choice([{}, {"do_sample": True, "top_k": 20}, {"repetition_penalty": 1.3}])
        )
        if random.random() < 0.3:  # another call in between, which shares the buffers
            model.generate(words(device, len(text)), max_new_tokens=random.choice([1, 4]))
        seed = random.randrange(1000)
        torch.manual_seed(seed)
        with torch.inference_mode(ours is None and random.random() < 0.5):
            result = generate_with_logits(model, text, past_key_values=ours, **options)
        torch.manual_seed(seed)
        assert_same_logits(
            result, generate_eagerly(untouched, text, 256, past_key_values=theirs, **options)
        )
        ours = cache_of(result)
        text = torch.cat([result.sequences, words(device, len(text), random.randrange(3))], 1)
