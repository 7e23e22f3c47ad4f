"""Start an engine on a job, on loopback and with no network, and score what it generates."""

import contextlib
import copy
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

# Without an address of its own, an engine looks for one by a socket to a public host.
_LOOPBACK = {
    **dict.fromkeys(
        ("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "SGLANG_HOST_IP", "MASTER_ADDR"), "127.0.0.1"
    ),
    **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
    **dict.fromkeys(
        ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "NCCL_IB_DISABLE"), "1"
    ),
    **dict.fromkeys(("NCCL_RAS_ENABLE", "VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"), "0"),
}
_ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "TORCH_COMPILE_DISABLE": "1", "OMP_NUM_THREADS": "1"}
_SECONDS = 900
READY = "ready"  # the file by which a process says that it waits for its turn


class Job(NamedTuple):
    model: str  # a folder
    rounds: Sequence[Sequence[Sequence[int]]]  # of prompts; an empty one clears vLLM's prefix cache
    new_tokens: int
    device: str
    options: dict[str, Any]  # the engine's own
    ranks: int = 1
    drops_last_key: bool = False  # a planted fault, which the judge must find
    rescores: bool = False  # vLLM then scores each row's tokens as a prompt too
    own_process: bool = False  # vLLM then starts one for its engine, whose compiles are not seen


class Engine(contextlib.AbstractContextManager["Engine"]):
    """An engine's processes, which start at once and end with the block."""

    def __init__(self, name: str, job: Job, folder: Path) -> None:
        self._name, self._folder = name, folder
        (folder / "job.json").write_text(json.dumps(job._asdict()))
        environment = engine_environment(folder, job.device)
        environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(job.own_process))
        command = [sys.executable, "-m", f"{__package__}.{name}_process", str(folder)]
        self._ranks: list[subprocess.Popen[bytes]] = []
        for rank in range(job.ranks):
            with self._log(rank).open("w") as log:
                own = {**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)}
                self._ranks.append(
                    subprocess.Popen(
                        command, env=own, stdin=subprocess.PIPE, stdout=log, stderr=log
                    )
                )

    def __exit__(self, *_: object) -> None:
        for process in self._ranks:
            process.kill()
            process.communicate()

    def wait_until_ready(self) -> None:
        """For a process that calls `wait_for_turn`. Its turn comes with `report`."""
        deadline = time.monotonic() + _SECONDS
        while not (self._folder / READY).exists():
            if self._ranks[0].poll() is not None or time.monotonic() > deadline:
                raise self._failure(0)
            time.sleep(0.1)

    def report(self) -> dict[str, Any]:
        """The first rank's, once all have ended."""
        for process in self._ranks:
            if process.stdin:
                process.stdin.close()
                process.stdin = None
        for rank, process in enumerate(self._ranks):
            if process.wait(_SECONDS):
                raise self._failure(rank)
        return json.loads((self._folder / "report.json").read_text())

    def _log(self, rank: int) -> Path:
        return self._folder / f"rank-{rank}.log"

    def _failure(self, rank: int) -> RuntimeError:
        return RuntimeError(f"{self._name} failed:\n{self._log(rank).read_text()[-5000:]}")


def run_engine(engine: str, job: Job, folder: Path) -> dict[str, Any]:
    """The first rank's report. Its "rows" each hold a prompt, tokens and log-probabilities."""
    with Engine(engine, job, folder) as running:
        return running.report()


def engine_environment(folder: Path, device: str) -> dict[str, str]:
    """Its caches lie in `folder`, and so do the entry points that no installed package declares."""
    import paged_decode_attn

    source = Path(paged_decode_attn.__file__).parent.parent
    points = ""
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="paged_decode_attn"):
        project = (source.parent / "pyproject.toml").read_text()
        for group, line in re.findall(r'\[project.entry-points."(.+)"\]\n(.+)', project):
            points += f"[{group}]\n{line.replace(chr(34), '')}\n"
    if device == "cpu":
        points += f"[vllm.platform_plugins]\ncpu_for_tests = {__package__}.vllm_cpu:platform\n"
    declared = folder / "site" / "engine_tests-0.dist-info"
    declared.mkdir(parents=True, exist_ok=True)
    (declared / "METADATA").write_text("Metadata-Version: 2.1\nName: engine-tests\nVersion: 0\n")
    (declared / "entry_points.txt").write_text(points)
    paths = [declared.parent, source, Path(__file__).parents[2], os.environ.get("PYTHONPATH")]
    return {
        **os.environ, **_LOOPBACK, **(_ON_CPU if device == "cpu" else {}),
        "VLLM_CACHE_ROOT": str(folder / "cache"), "VLLM_CONFIG_ROOT": str(folder / "config"),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
    }  # fmt: skip


def log_probability_error(
    model: Any, rows: Sequence[dict[str, Any]], storage: str | None = None
) -> float:
    """The engine's mean error against transformers in fp32, as a multiple of `model`'s own in bf16.

    All three score the engine's tokens, so a fork hides nothing. With a `storage` of `RoundedCache`,
    transformers rounds its keys and values too.
    """
    model.set_attn_implementation("eager")
    rounded, exact = (_scores(x, rows, storage) for x in (model, copy.deepcopy(model).float()))
    served = torch.tensor([x for row in rows for x in row["log_probabilities"]], device="cpu")
    return float((served - exact).abs().mean() / (rounded - exact).abs().mean())


@torch.no_grad()
def _scores(model: Any, rows: Sequence[dict[str, Any]], storage: str | None) -> torch.Tensor:
    from ..inputs.rounded_cache import RoundedCache

    scores = []
    for row in rows:
        text, start = (
            torch.tensor([row["prompt"] + row["tokens"]], device=model.device),
            len(row["prompt"]),
        )
        cache = {"past_key_values": RoundedCache(storage)} if storage else {"use_cache": False}
        logits = model(text, **cache).logits[0, start - 1 : -1].float()
        scores.append(logits.log_softmax(-1).gather(1, text[0, start:, None])[:, 0])
    return torch.cat(scores).cpu()
