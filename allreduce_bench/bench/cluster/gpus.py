"""This module lists the GPUs of this machine."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Gpu:
    model: str
    uuid: str
    memory: int


def has_gpu_driver() -> bool:
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def gpus() -> list[Gpu]:
    """Return the GPUs that torch can use."""
    if not has_gpu_driver():  # spares the import of torch
        return []
    import torch

    usable = torch.cuda.device_count() if torch.cuda.is_available() else 0
    found = map(torch.cuda.get_device_properties, range(usable))
    return [Gpu(gpu.name, str(gpu.uuid), gpu.total_memory) for gpu in found]
