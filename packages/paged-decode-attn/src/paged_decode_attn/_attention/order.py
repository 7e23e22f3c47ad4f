"""The one order in which all families sum a batch-invariant call. `kernels/order.py` follows it.

It may follow from the card, the head sizes and the cache's format, and from nothing that could
differ between two calls for one token.
"""

from .._runtime.hardware import Hardware
from .hopper.family import fits_hopper, hopper_keys, in_whole_lines
from .hopper.latent import LATENT_TILING, has_latents
from .plain.tiling import WIDEST_QUERIES, tiling_for
from .problem import Order, Problem

# A prompt pays for each fold, and a short decode row waits for its longest segment. MLA's states
# are as large as two tiles of its keys, and a selection is short.
_SEGMENTS, _LATENT_SEGMENTS, _SPARSE_SEGMENTS = (256, 4), (512, 64), (256, 64)


def in_one_order(card: Hardware, problem: Problem) -> Problem:
    """On Hopper the plain families take the Gluon ones' tiles, even where those cannot run."""
    latent, hopper = has_latents(problem), card.arch == 90
    flat_fp8 = problem.key_format.element.bytes == 1 and not problem.key_format.tiled
    parts = 2 if flat_fp8 and not (latent and hopper) else 1
    if parts == 2:  # the blocks decide where the odd channels join
        problem = in_whole_lines(problem)
    if hopper and latent:
        keys = LATENT_TILING.keys
    elif hopper and fits_hopper(problem):
        keys = hopper_keys(problem)
    else:
        keys = tiling_for(card, problem, WIDEST_QUERIES).keys
    segments = _SPARSE_SEGMENTS if problem.sparse else _LATENT_SEGMENTS if latent else _SEGMENTS
    totals = 8 if latent and hopper else min(keys // 2, 32)
    return problem._replace(order=Order(keys, parts, totals, *segments))
