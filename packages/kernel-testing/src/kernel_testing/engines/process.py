"""What the engines' processes share: their job, and a watch on our operator."""

import collections
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..cards import SMALL_HOPPER, stand_in_card
from ..compilation import count_compiles
from ..interpreter import use_interpreter
from .jobs import READY, Job

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
JOB = Job(**json.loads((FOLDER / "job.json").read_text()))
RENDEZVOUS = f"file://{FOLDER / 'store'}"  # one over TCP would listen on every interface
_OPTIONS = (
    "window",
    "capped",
    "sinks",
    "alibi_slopes",
    "k_scale",
    "key_scales",
    "table_rows",
    "tree_mask",
    "lse",
    "batch_invariant",
)
_seen: collections.Counter[str] = collections.Counter()
_ON_HOPPER = contextlib.ExitStack()


def watch_attention() -> None:
    """On a CPU, the kernels run in the interpreter."""
    if JOB.device == "cpu":
        use_interpreter(checked_modules="paged_decode_attn")
    from paged_decode_attn._paged.operator import attention_op

    if JOB.device == "cpu":  # for the rest of the process
        _ON_HOPPER.enter_context(stand_in_card(SMALL_HOPPER))
    run = attention_op.run

    def watched(call: Any) -> None:
        _seen["calls"] += 1
        for name in _OPTIONS:
            value = getattr(call, name)
            _seen[name] += bool(value) if isinstance(value, int) else value is not None
        _seen["latent"] += call.value_cache.shape[3] >= 256
        _seen["overlapping_rows"] += call.block_table.stride() == (1, 1)
        _seen["fp8"] += call.key_cache.itemsize == 1
        _seen["fp8_query"] += call.query.itemsize == 1
        if JOB.drops_last_key:
            call.seq_lens = call.seq_lens - 1
        run(call)

    vars(attention_op)["run"] = watched


@contextlib.contextmanager
def compiles() -> Iterator[list[str]]:
    """Our kernels that compile inside it. An engine's own may."""
    if JOB.device == "cpu":
        yield []
    else:
        with count_compiles(package="paged_decode_attn") as names:
            yield names


def wait_for_turn() -> None:
    """Idle until the caller closes our input."""
    (FOLDER / READY).touch()
    sys.stdin.read()


def finish(**report: Any) -> None:
    """Leaves at once, as an engine's threads may outlive it."""
    if RANK == 0:
        (FOLDER / "report.json").write_text(json.dumps({**report, "seen": +_seen}))
    sys.stdout.flush()
    os._exit(0)
