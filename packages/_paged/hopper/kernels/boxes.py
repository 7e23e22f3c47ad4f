"""Copies by the tensor memory accelerator, through a `boxes.PageBoxes`."""

from .gluon import gl, jit, reinterpret, start_box


@jit
def copy_boxes(
    part: gl.shared_memory_descriptor,
    boxes,
    full: gl.shared_memory_descriptor,
    stage: gl.tensor,
    places: gl.tuple,
    kv_head: gl.tensor,
    FIRST: gl.constexpr,
) -> None:
    """Fill a stage, from channel `FIRST` on. `places` has each run's page and its first row there."""
    ROWS: gl.constexpr = boxes.block_type.shape[2]
    LINE: gl.constexpr = boxes.block_type.shape[3]
    RUNS: gl.constexpr = len(places)
    LINES: gl.constexpr = part.shape[2] // LINE
    COUNT: gl.constexpr = part.shape[0] * LINES * RUNS
    blocks = reinterpret(part, boxes.dtype, [COUNT, 1, 1, ROWS, LINE], boxes.layout)
    for run in gl.static_range(RUNS):
        for line in gl.static_range(LINES):
            corner = [places[run][0], kv_head, places[run][1], FIRST + line * LINE]
            start_box(boxes, corner, full, blocks.index((stage * LINES + line) * RUNS + run))
