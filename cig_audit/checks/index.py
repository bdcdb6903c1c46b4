"""Checks that a user's index holds this model's vectors for these pictures, each under its own id."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from cig_core.data.pictures import NO_BACKGROUND, WHITE, Picture, checked_background
from cig_core.errors import InputError
from cig_core.indexes import Index, lengths
from cig_core.retriever import unit

Embed = Callable[[Sequence[Picture]], Tensor]  # to unit vectors on the CPU

_SPOT_CHECKS = 8
_SOUGHT_FOR_TRANSPARENCY = 256
_LEAST_COSINE = 0.999
_LEAST_USUAL_COSINE = 0.5  # of compressed vectors
_COMPRESSED_CHECKS = 32
_FAR_WORSE = 10  # times the error, 1 − cosine
_MOST_NEARER = 0.1  # the share of compressed vectors that usually fit a picture better than its own; 0.5 by chance
_LENGTH_ROUNDING = 0.005


def spot_check(index: Index, pictures: Sequence[Picture], embed: Embed) -> None:
    """Embeds a few pictures of each shard again, a few transparent ones, and all whose id is unconfirmed."""
    all_rows = range(len(pictures))
    rows = [row for shard in index.shards or [all_rows] for row in _drawn(shard, _SPOT_CHECKS)]
    transparent = (row for row in _drawn(all_rows, _SOUGHT_FOR_TRANSPARENCY) if pictures[row].is_transparent())
    rows = list(dict.fromkeys([*rows, *islice(transparent, _SPOT_CHECKS), *index.unconfirmed]))
    fresh = embed([pictures[row] for row in rows])
    if fresh.shape[1] != index.vectors.shape[1]:
        raise InputError(f"the index has dimension {index.vectors.shape[1]}, but the model gives {fresh.shape[1]}")
    cosines = (fresh * _stored(index, rows)).sum(dim=1)
    if not index.lossy and cosines.min() < _LEAST_COSINE:
        raise _disagreement(index, pictures, rows[int(cosines.argmin())], float(cosines.min()), embed)


def check_compressed(index: Index, pictures: Sequence[Picture], fresh: Tensor, embed: Embed) -> None:
    """`fresh` is the whole gallery's. Compression may be coarse, so each vector is judged by how coarse it is."""
    stored = _stored(index, range(len(pictures)))
    cosines = (fresh * stored).sum(dim=1)
    if cosines.median() < _LEAST_USUAL_COSINE:
        raise _disagreement(index, pictures, int(cosines.argmin()), float(cosines.min()), embed)
    for shard in index.shards or [range(len(pictures))]:
        if (row := _misplaced(shard, stored, fresh, cosines)) is not None:
            raise _disagreement(index, pictures, row, float(cosines[row]), embed)
    # Compression cannot stretch a unit vector by more than it turns it.
    turns = cosines.clamp(1e-3, 1).double().arccos().tan()
    found = torch.from_numpy(lengths(index.vectors))
    if ((found - 1).abs() > _LENGTH_ROUNDING + torch.maximum(turns, turns.median())).any():
        raise InputError(
            f"the index ranks vectors that are not of unit length ({found.min():.3g} to {found.max():.3g}, which "
            "their compression does not explain); certificates assume cosine search"
        )


def _misplaced(shard: range, stored: Tensor, fresh: Tensor, cosines: Tensor) -> int | None:
    """A row whose compressed vector fits its picture too badly, beside the others, to have been made from it."""
    errors = 1 - cosines[shard.start : shard.stop]
    unusual = max(1 - _LEAST_COSINE, _FAR_WORSE * float(errors.median()))
    worst = shard.start + errors.argsort(descending=True)[:_SPOT_CHECKS]
    rows = [*worst.tolist(), *_drawn(shard, _COMPRESSED_CHECKS)]
    shares = []
    for row in rows:
        own_error, all_errors = 1 - cosines[row], 1 - stored @ fresh[row]
        if own_error > unusual and own_error > _FAR_WORSE * all_errors.min():
            return row
        shares.append((all_errors < own_error - 1e-5).float().mean())
    return rows[0] if np.median(shares) > _MOST_NEARER else None


def _drawn(rows: range, count: int) -> list[int]:
    return (rows.start + np.random.default_rng(0).permutation(len(rows))[:count]).tolist()


def _stored(index: Index, rows: Sequence[int]) -> Tensor:
    return unit(torch.from_numpy(index.vectors[list(rows)]), "a vector of the index")


def _disagreement(index: Index, pictures: Sequence[Picture], row: int, cosine: float, embed: Embed) -> InputError:
    picture, remedy = pictures[row], "Check the model, its preprocessing and the order of --ids"
    if index.unconfirmed:
        remedy += '. The index has labels of its own: give --ids as JSON from label to id, such as {"7": "a.jpg"}'
    if picture.is_transparent():
        names = (NO_BACKGROUND, "black", WHITE)
        on_each = [replace(picture, background=checked_background(name)) for name in names]
        fits = embed(on_each) @ _stored(index, [row])[0]
        if fits.max() >= _LEAST_COSINE or (index.lossy and fits.max() > cosine):
            best = names[int(fits.argmax())]
            remedy = f"It is transparent, and the index was made with another background: give --background {best}"
        else:
            remedy += ". The picture is transparent, so check --background too"
    return InputError(f'the index disagrees with the model on "{index.ids[row]}" (cosine {cosine:.4f}). {remedy}')
