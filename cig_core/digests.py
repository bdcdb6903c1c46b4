"""Hashes that say whether two runs used the same things."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor, nn


def digest(*parts: Any) -> str:
    """SHA-256 of JSON-able values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def tensor_digest(tensor: "Tensor") -> str:
    import torch

    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
    return digest(tuple(tensor.shape), str(tensor.dtype), hashlib.sha256(data.data).hexdigest())


def module_digest(*modules: "nn.Module") -> str:
    tensors = (item for module in modules for item in (*module.named_parameters(), *module.named_buffers()))
    return digest([(name, tensor_digest(tensor)) for name, tensor in tensors])
