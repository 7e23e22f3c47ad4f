"""vLLM's CPU platform, which chooses attention as the one for CUDA does."""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

Tensor = torch.Tensor


def _map_slots(bounds: Tensor, positions: Tensor, table: Tensor, slots: Tensor, size: int) -> None:
    rows = torch.repeat_interleave(bounds.diff().long())
    places = positions[: len(rows)]
    slots[: len(rows)] = table[rows, places // size] * size + places % size


# What the CPU's runner takes from the library that this wheel lacks.
_LIBRARY = torch.library.Library("_C", "FRAGMENT")
for _schema, _function in {
    "init_cpu_memory_env(int[] nodes) -> ()": lambda _: None,
    "compute_slot_mapping_kernel_impl(Tensor a, Tensor b, Tensor c, Tensor(d!) d, int e) -> ()": _map_slots,
}.items():
    _LIBRARY.impl(_LIBRARY.define(_schema), _function, "CompositeExplicitAutograd")
for _name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):  # looked up, and never called
    _LIBRARY.define(f"{_name}(Tensor(a!) out, Tensor x) -> ()")
# With these instructions, vLLM would take its GEMMs and convolutions from that library too.
for _name in ("_is_amx_tile_supported", "_is_avx512_bf16_supported"):
    setattr(torch.cpu, _name, lambda: False)


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, **_: Any
    ) -> str:
        backend, wanted = selected_backend.get_class(), attn_selector_config._asdict()
        if reasons := backend.validate_configuration(
            device_capability=DeviceCapability(9, 0), **wanted
        ):
            raise ValueError(f"{selected_backend} is not valid: {reasons}")
        return ".".join(backend.full_cls_name())
