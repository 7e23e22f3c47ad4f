"""One rank of vLLM, on the job in the folder that the command line names."""

import json
from pathlib import Path
from typing import Any

from .process import JOB, RANK, RENDEZVOUS, compiles, finish, watch_attention


def meet_through_a_file() -> None:
    from vllm.v1.executor import uniproc_executor as executors

    for executor in (executors.UniProcExecutor, executors.ExecutorWithExternalLauncher):
        executor._distributed_args = lambda _: (RENDEZVOUS, RANK, RANK)


def start() -> Any:
    from vllm import LLM, ModelRegistry

    # Else vLLM imports itself again in another process, only to inspect the class.
    for name in json.loads(Path(JOB.model, "config.json").read_text())["architectures"]:
        if name in ModelRegistry.models:
            ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    meet_through_a_file()
    options = {"skip_tokenizer_init": True, "dtype": "bfloat16", "attention_backend": "CUSTOM"}
    if JOB.device == "cpu":
        from triton.runtime.interpreter import InterpretedFunction

        InterpretedFunction.constexprs = ()  # which vLLM's merge across ranks counts
        options.update(enforce_eager=True, compilation_config={"custom_ops": ["none"]})
    if JOB.ranks > 1:
        options.update(
            tensor_parallel_size=JOB.ranks, distributed_executor_backend="external_launcher"
        )
    return LLM(JOB.model, seed=0, **{**options, **JOB.options})


def rescore(engine: Any, rows: list[dict[str, Any]]) -> None:
    from vllm import SamplingParams

    requests = [{"prompt_token_ids": row["prompt"] + row["tokens"]} for row in rows]
    sampling = SamplingParams(temperature=0, max_tokens=1, detokenize=False, prompt_logprobs=1)
    for row, result in zip(rows, engine.generate(requests, sampling, use_tqdm=False), strict=True):
        steps = zip(row["tokens"], result.prompt_logprobs[len(row["prompt"]) :], strict=True)
        row["as_prompt"] = [step[token].logprob for token, step in steps]


def main() -> None:
    watch_attention()
    from vllm import SamplingParams

    engine, rows, cached = start(), [], 0
    sampling = SamplingParams(
        temperature=0, max_tokens=JOB.new_tokens, ignore_eos=True, detokenize=False, logprobs=1
    )
    with compiles() as compiled:
        for prompts in JOB.rounds:
            if not prompts:
                engine.reset_prefix_cache()
                continue
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            results = engine.generate(requests, sampling, use_tqdm=False)
            for prompt, result in zip(prompts, results, strict=True):
                tokens, steps = list(result.outputs[0].token_ids), result.outputs[0].logprobs
                chosen = [step[token].logprob for token, step in zip(tokens, steps, strict=True)]
                rows.append({"prompt": prompt, "tokens": tokens, "log_probabilities": chosen})
                cached += result.num_cached_tokens or 0
        if JOB.rescores:
            rescore(engine, rows)
    finish(rows=rows, cached=cached, compiled=compiled)


if __name__ == "__main__":
    main()
