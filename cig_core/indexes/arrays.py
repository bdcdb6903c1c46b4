"""Gallery vectors that are saved as one array."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cig_core.errors import InputError

SUFFIXES = (".npy", ".safetensors")


def read_array(path: Path) -> NDArray[np.float32]:
    try:
        vectors = np.load(path, allow_pickle=False) if path.suffix.lower() == ".npy" else _from_safetensors(path)
        if vectors.ndim != 2 or not vectors.size or vectors.dtype.kind != "f":
            raise ValueError(f"it holds {vectors.dtype} of shape {vectors.shape}")
        return np.ascontiguousarray(vectors, dtype=np.float32)
    except Exception as error:  # safetensors has a type of its own
        raise InputError(f"{path}: should hold one (items, d) array of floats: {error}") from error


def _from_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    tables = {
        name: tensor for name, tensor in load_file(path).items() if tensor.ndim == 2 and tensor.is_floating_point()
    }
    if len(tables) != 1:
        raise ValueError(f"it has {len(tables)} such tensors ({', '.join(list(tables)[:5])})")
    return tables.popitem()[1].float().numpy()
