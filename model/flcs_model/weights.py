"""A network's weights as the plain float16 arrays of a model file."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from flcs_shared.storage.npz import Arrays

Network = TypeVar("Network", bound=nn.Module)


def to_arrays(network: nn.Module, prefix: str) -> Arrays:
    """Batch norm's statistics stay in float32, since a variance can pass float16's range."""
    wide = dict(network.named_buffers())
    return {
        f"{prefix}.{name}": (value.float() if name in wide else value.half()).cpu().numpy()
        for name, value in network.state_dict().items()
    }


def from_arrays(build: Callable[[], Network], arrays: Arrays) -> Network:
    """Raises RuntimeError or ValueError unless the arrays are finite and of the network's shapes."""
    with torch.device("meta"):  # allocate nothing until the file's own weights prove the shape
        network = build()
    weights = {name: torch.tensor(array, dtype=torch.float32) for name, array in arrays.items()}
    if not all(weight.isfinite().all() for weight in weights.values()):
        raise ValueError("a weight is not finite")
    network.load_state_dict(weights, assign=True)
    return network.requires_grad_(False)
