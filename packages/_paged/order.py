"""The one order in which all families sum a batch-invariant call. `kernels/order.py` follows it.

It may follow from the card, the head sizes and the cache's format, and from nothing that could
differ between two calls for one token.
"""

from .._runtime.formats import SCALED_LAYOUTS
from .._runtime.hardware import Hardware
from .hopper.family import fits_hopper, hopper_keys, in_whole_lines
from .hopper.latent import LATENT_TILING, has_latents
from .hopper.pipeline import folds_on_chip
from .plain.tiling import WIDEST_QUERIES, tiling_for
from .problem import Order, Problem

# A prompt pays for each fold, and a decode row waits for its longest segment. So the first ones are
# short, and a long row has about as many as fill the card with 8 KV heads.
_SHORT = 256, (1024, 8192, 16384, 65536, 262144)
# The Gluon kernels fold wide heads through the L2, at a cost that follows the queries.
_MEDIUM, _LONG = (512, (32768, 131072, 524288)), (1024, (65536, 262144))
# A selection has a few thousand keys, which a lone token must spread over the card.
_SPARSE = 256, (16384, 65536)


def in_one_order(card: Hardware, problem: Problem) -> Problem:
    """On Hopper the plain families take the Gluon ones' tiles, even where those cannot run."""
    latent, hopper = has_latents(problem), card.arch == 90
    flat_fp8 = (
        problem.key_format.element.bytes == 1 and problem.key_format.layout not in SCALED_LAYOUTS
    )
    parts = 2 if flat_fp8 and not (latent and hopper) else 1
    if problem.key_format.layout == "nvfp4":
        parts = 4
    if parts == 2:  # the blocks decide where the odd channels join
        problem = in_whole_lines(problem)
    late_scale = hopper and not latent and fits_hopper(problem)
    if hopper and latent:
        keys = LATENT_TILING.keys
    elif late_scale:
        keys = hopper_keys(problem)
    else:
        keys = tiling_for(card, problem, WIDEST_QUERIES).keys
    totals = 8 if hopper and latent else min(keys // 2, 32)
    return problem._replace(order=Order(keys, parts, totals, late_scale, *_segments(problem)))


def _segments(problem: Problem) -> tuple[int, tuple[int, ...]]:
    if folds_on_chip(problem):
        return _SHORT
    if problem.sparse:
        return _SPARSE
    few_queries = has_latents(problem) and problem.heads.group <= LATENT_TILING.queries // 2
    return _MEDIUM if few_queries else _LONG
