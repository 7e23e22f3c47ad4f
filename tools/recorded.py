"""The recorded benchmark results: the JSON files under `packages/*/benchmarks/results/`."""

import functools
import json
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


@functools.cache
def recorded(name: str) -> Any:
    (path,) = ROOT.glob(f"packages/*/benchmarks/results/{name}.json")
    return json.loads(path.read_text())


def rows_of(name: str, table: str) -> list[Any]:
    rows = [row for row in recorded(name)["rows"] if row["table"] == table]
    return list(map(_with_flashinfer, rows)) if name == "paged-h100" else rows


def _with_flashinfer(row: Any) -> Any:
    """Its kernels take minutes to build, so it has a run of its own on that kind of card."""
    apart = {(r["table"], r["label"]): r["device_us"] for r in recorded("flashinfer")["rows"]}
    times = apart.get((row["table"], row["label"]), {})
    missing = {name: time for name, time in times.items() if name not in row["device_us"]}
    return {**row, "device_us": {**row["device_us"], **missing}}


def generate_rows() -> list[Any]:
    """Ours beside the peers, whose compiles take so long that they have a run of their own."""
    peers = {(row["shape"], row["case"]): row for row in recorded("generate-peers")["rows"]}
    return [{**peers[row["shape"], row["case"]], **row} for row in recorded("generate")["rows"]]


def job_rows() -> list[Any]:
    """Ours beside vLLM's, which needs an environment of its own."""
    rows = {row["label"]: dict(row) for row in rows_of("jobs", "jobs")}
    for name, table in (("jobs-vllm", "vllm"), ("jobs-vllm-invariant", "vllm-invariant")):
        for row in rows_of(name, table):
            rows[row["label"]][table] = row["seconds"]
    return list(rows.values())


def data_set_rows() -> tuple[Any, Any]:
    """Ours and vLLM's."""
    return rows_of("data-set", "ours")[0], rows_of("data-set-vllm", "vllm")[0]


def grpo_rows() -> tuple[Any, Any, Any]:
    """Ours, stock TRL's, and the latter with vLLM's time for the rollout."""
    (ours,), (stock,) = (recorded(name)["rows"] for name in ("grpo", "grpo-stock"))
    (rollout,) = (row["vllm"] for row in job_rows() if row["label"] == "rollout")
    with_vllm = {"rollout": rollout, "seconds": rollout + stock["seconds"] - stock["rollout"]}
    return ours, stock, with_vllm


def engine_loads(name: str) -> dict[str, dict[str, Any]]:
    """For each load in vLLM, the row of each back end."""
    loads: dict[str, dict[str, Any]] = {}
    for row in recorded(name)["rows"]:
        loads.setdefault(row["label"], {})[row["backend"]] = row
    return loads


def best_peer(row: Any) -> tuple[float, str]:
    return min((time, name) for name, time in row["device_us"].items() if name != "ours")
