"""One rank of SGLang's model runner, on the job in the folder that the command line names."""

import contextlib
import os
from typing import Any

from .absent import load_sglang_plugins
from .process import JOB, RANK, RENDEZVOUS, compiles, finish, watch_attention

_FOR_GOOD = contextlib.ExitStack()


def start() -> Any:
    from sglang.srt import runtime_context as context
    from sglang.srt.configs import model_execution as execution
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.server_args import ServerArgs

    options = {"dtype": "bfloat16", "attention_backend": "paged_decode_attn", **JOB.options}
    options.update(host="127.0.0.1", device=JOB.device, tp_size=JOB.ranks, skip_tokenizer_init=True)
    # Each size is captured at the start, and the tests' steps have up to 88 tokens.
    options.setdefault("cuda_graph_bs_prefill", [8, 96])
    arguments = ServerArgs(model_path=JOB.model, disable_cuda_graph=JOB.device == "cpu", **options)
    arguments.resolve_once()
    context.publish(
        arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=RANK, gpu_id=0)
    )
    model, role = ModelConfig.from_server_args(arguments), execution.ModelRole.TARGET
    bootstrap.init_parallel_runtime(server_args=arguments, device=JOB.device, dist_port=0)
    bootstrap.init_layer_runtime(model_config=model)
    context.install_model_execution_configs(
        execution.resolve_model_execution_configs({role: model})
    )
    _FOR_GOOD.enter_context(execution.model_role_scope(role))
    if JOB.device == "cpu":  # SGLang's own invariant matmuls are for a GPU alone
        ModelRunner.maybe_enable_batch_invariant_mode = lambda _: None
    runner = ModelRunner(
        model_config=model, mem_fraction_static=0.9, gpu_id=0, nccl_port=0, server_args=arguments
    )
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    return runner


def main() -> None:
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = RENDEZVOUS
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(["0"] * JOB.ranks)
    watch_attention()
    load_sglang_plugins()
    from sglang.srt.runtime_context import get_memory

    from .sglang_steps import Server

    server = Server(start())
    with compiles() as compiled:
        rows = [row for prompts in JOB.rounds for row in server.generate(prompts, JOB.new_tokens)]
    finish(
        rows=rows, cached=server.cached, compiled=compiled, replayed=sorted(server.replayed),
        keeps_radix_cache=not get_memory().disable_radix_cache,
    )  # fmt: skip


if __name__ == "__main__":
    main()
