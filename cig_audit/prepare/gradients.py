"""Whether attacks and offsets can differentiate through a retriever."""

from collections.abc import Callable

import torch
from torch import Tensor

from certify.sampling.noise import Stream
from cig_core.errors import InputError, RunError
from cig_core.retriever import BoundQuery

_STREAM = Stream.of("preflight")


@torch.enable_grad()
def gradient(query: BoundQuery, before: Callable[[Tensor], Tensor], image: Tensor) -> Tensor | None:
    """Of h behind `before`, along a random direction. None for a retriever that autograd cannot see through."""
    inputs = image[None].clone().requires_grad_()
    try:
        embedded = query.embed(before(inputs), [_STREAM.generator()])[0]
        direction = _STREAM.gaussian(range(1), (len(embedded),), embedded.device)[0]
        return torch.autograd.grad((embedded * direction).sum(), inputs)[0]
    except torch.OutOfMemoryError as error:
        raise InputError(
            "one gradient does not fit in memory; use --attack none, or --generator-gradient none"
        ) from error
    except RuntimeError as error:  # it detaches, or turns the images into NumPy arrays
        if isinstance(error, RunError):
            raise
        return None


def is_usable(found: Tensor) -> bool:
    return bool(found.isfinite().all() and found.any())
