"""The process behind `time_vllm`."""

import json
import statistics
import time
from typing import Any

from .process import FOLDER, JOB, compiles, finish, wait_for_turn, watch_attention
from .timing import Load, Timing
from .vllm_process import meet_through_a_file, start


def timed(engine: Any, load: Load) -> Timing:
    from vllm import SamplingParams

    if not load.cached:
        engine.reset_prefix_cache()
    requests = [{"prompt_token_ids": prompt} for prompt in load.prompts]
    sampling = [
        SamplingParams(
            temperature=load.temperature, max_tokens=n, ignore_eos=True, detokenize=False
        )
        for n in load.new_tokens
    ]
    begin = time.perf_counter()
    results = engine.generate(requests, sampling, use_tqdm=False)
    seconds = time.perf_counter() - begin
    if [len(result.outputs[0].token_ids) for result in results] != load.new_tokens:
        raise AssertionError("vLLM gave other numbers of tokens than it was asked for")
    waits = [result.metrics.first_token_latency for result in results if result.metrics]
    return Timing(seconds, statistics.mean(waits) if waits else None)


def main() -> None:
    if JOB.device == "cpu":
        watch_attention()
    engine, (warm_up, loads) = start(), json.loads((FOLDER / "loads.json").read_text())
    with compiles() as compiled:
        for fields in warm_up:
            timed(engine, Load(*fields))
        wait_for_turn()
        timings = [timed(engine, Load(*fields)) for fields in loads]
    engine.llm_engine.engine_core.shutdown()
    finish(timings=timings, compiled=compiled)


if __name__ == "__main__":
    main()
elif __name__ == "__mp_main__":  # the engine's own process, if vLLM spawns it
    meet_through_a_file()
