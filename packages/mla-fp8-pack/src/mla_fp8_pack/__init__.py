"""MLA's FP8 packing and latent cache."""

from . import _symlinks, reference  # noqa: F401
from .latent_cache import gather_latent_cache, write_latent_cache
from .pack import mla_kv_pack_quantize_fp8, pack_query
from .project import project_pack_fp8
from .rotate import rotate_and_write_latent

__version__ = "0.1.0"
__all__ = [
    "gather_latent_cache",
    "mla_kv_pack_quantize_fp8",
    "pack_query",
    "project_pack_fp8",
    "reference",
    "rotate_and_write_latent",
    "write_latent_cache",
]
