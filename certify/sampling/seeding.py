"""Makes a user's random retriever repeatable, where it draws from the global generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from certify.sampling.noise import Stream


@contextmanager
def seeded(stream: Stream) -> Iterator[None]:
    """Seeds the global generators, from which a user's random retriever draws, and puts them back afterwards."""
    states, seed = (random.getstate(), np.random.get_state()), stream.key % 2**32  # noqa: NPY002
    with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes milliseconds over absent devices
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(seed)
        random.seed(stream.key)
        np.random.seed(seed)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
