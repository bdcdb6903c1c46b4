"""Reads a file of weights without running anything in it, and says when they do not fit a model."""

import pickle
import warnings
import zipfile
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from cig_core.errors import InputError, in_brief, some_of

Weights = dict[str, Tensor]

_WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")  # of DistributedDataParallel, torch.compile and Lightning
_RECORDS_OF_TRAINING = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "numpy.ndarray",
    "argparse.Namespace",
    "pathlib.PosixPath",
)
_RESAVE = "safetensors.torch.save_file(model.state_dict(), 'weights.safetensors')"


class _Skipped:
    """Stands in for what trainers save beside the weights, such as a NumPy score. No foreign code runs."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if _is_torchscript(path):
        raise InputError(
            f"{path} is a TorchScript archive, which holds code. If you trust it, convert it in Python: "
            f"model = torch.jit.load({path.name!r}, 'cpu'); {_RESAVE}"
        )
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        stand_ins: list[Any] = [(_Skipped, name) for name in _RECORDS_OF_TRAINING]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: not a checkpoint of plain tensors, the only kind that is safe to load. If you trust it, load the "
            f"model with its own code, and save the weights alone: {_RESAVE}"
        ) from error
    except Exception as error:  # a damaged file raises many types
        raise InputError(f"{path}: not a checkpoint of plain tensors, or damaged ({in_brief(error)})") from error
    if not isinstance(saved, dict):
        raise InputError(f"{path}: holds a {type(saved).__name__}, not weights by name")
    return saved


def _is_torchscript(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


def weights_in(path: Path, saved: Mapping[str, Any], entries: Sequence[str]) -> Weights:
    """The first of the `entries` that the checkpoint has, or else the whole of it, without its wrappers' prefixes."""
    chosen = next((saved[entry] for entry in entries if isinstance(saved.get(entry), Mapping)), saved)
    if not chosen or not all(isinstance(value, Tensor) for value in chosen.values()):
        raise InputError(f"{path}: holds no state dict; its keys are {_some([str(key) for key in chosen])}")
    return unwrapped(chosen)


def unwrapped(weights: Mapping[str, Tensor]) -> Weights:
    named = {str(key).replace("._orig_mod.", "."): value for key, value in weights.items()}  # a compiled part
    for prefix in _WRAPPER_PREFIXES:
        if named and all(key.startswith(prefix) for key in named):
            return unwrapped({key.removeprefix(prefix): value for key, value in named.items()})
    return named


def load_diffusers_model(kind: Any, path: str | Path, subfolder: str | None, **options: Any) -> Any:
    """A frozen model whose weights are exactly its checkpoint's, where diffusers would only warn."""
    model, info = kind.from_pretrained(
        path, subfolder=subfolder, dtype=torch.float32, output_loading_info=True, **options
    )
    require_exact_fit(Path(path, subfolder or ""), info["missing_keys"], info["unexpected_keys"])
    return model.eval().requires_grad_(False)


def require_exact_fit(source: object, missing: Collection[str], unused: Collection[str]) -> None:
    problems = []
    if missing:
        problems.append(f"has no weights for {_some(missing)}, which would be left random")
    if unused:
        problems.append(f"holds {_some(unused)}, which the model would leave unused")
    if problems:
        raise InputError(f"{source} {', and '.join(problems)}. Check that the architecture is the one that was trained")


def require_same_sizes(source: object, weights: Weights, model: nn.Module, except_for: Collection[str] = ()) -> None:
    """The libraries would interpolate positions of another size, and so make another model."""
    for key, own in model.state_dict().items():
        if key in weights and key not in except_for and weights[key].numel() != own.numel():
            raise InputError(
                f"{source}: {key} has the shape {tuple(weights[key].shape)}, but the model's has {tuple(own.shape)}. "
                "Check the architecture, and give --image-size if it was trained at another size"
            )


def _some(keys: Collection[str]) -> str:
    return some_of(sorted(key[:100] for key in keys), 3) or "none"
