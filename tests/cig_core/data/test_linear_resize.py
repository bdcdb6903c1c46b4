"""One step in the upload moves no value of the input by more than 1/255."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from cig_core.data.preprocessing import LinearResize, Preprocessing

FRAMINGS = [
    Preprocessing(224),
    Preprocessing(224, "squash"),
    Preprocessing(224, "longest"),
    Preprocessing(224, crop_share=0.875),
    Preprocessing(224, pad_ratio=1.25),
]
SIDES = st.integers(1, 40) | st.integers(41, 700)
CAST = 2**-24  # float32's spacing below 1: each of two inputs is rounded by at most half of it


def picture(values):
    return Image.fromarray(values.astype(np.uint8))


@given(SIDES, SIDES, st.sampled_from([8, 33, 64]), st.sampled_from(FRAMINGS), st.integers(1, 8), st.booleans())
@example(8000, 100, 64, FRAMINGS[1], 1, True)
def test_s_steps_move_the_input_by_at_most_s_root_d_over_255(width, height, size, framing, steps, worst):
    """A has no negative entry, so the worst signs are all alike."""
    rng, resize = np.random.default_rng(width * height), LinearResize(framing, size)
    upload = rng.integers(steps, 256 - steps, (height, width, 3))
    signs = np.ones_like(upload) if worst else rng.choice([-1, 1], upload.shape)
    change = resize(picture(upload + steps * signs)).double() - resize(picture(upload)).double()
    assert change.shape == (3, size, size)
    assert change.abs().max() <= steps / 255 + CAST
    assert change.norm() <= (steps / 255 + CAST) * (3 * size**2) ** 0.5
    for matrix in resize.matrices(width, height):
        assert matrix.min() >= 0
        assert matrix.sum(dim=1).max() <= 1 + 1e-14


def test_it_is_the_mean_of_each_block(rng):
    upload = rng.integers(256, size=(24, 40, 3))
    blocks = upload.reshape(8, 3, 8, 5, 3).mean(axis=(1, 3)).transpose(2, 0, 1) / 255
    np.testing.assert_allclose(LinearResize(FRAMINGS[1], 8)(picture(upload)), blocks, atol=CAST)


@pytest.mark.parametrize("framing", FRAMINGS)
@pytest.mark.parametrize("size", [(500, 300), (260, 610), (100, 90)])
def test_it_looks_at_what_the_stock_preprocessing_does(rng, framing, size):
    smooth = picture(rng.integers(256, size=(5, 5, 3))).resize(size, Image.Resampling.BICUBIC)
    assert (LinearResize(framing, 224)(smooth) - framing(smooth)).abs().mean() < 0.004


@pytest.mark.parametrize("framing", FRAMINGS)
@given(st.sampled_from([112, 223, 224, 256, 280]), st.sampled_from([224, 225, 256, 300]))
def test_only_crops_means_that_every_value_is_one_of_the_uploads(framing, width, height):
    upload = 255 * np.random.default_rng(0).integers(2, size=(height, width, 3))
    assert framing.only_crops(width, height) == bool(torch.isin(framing(picture(upload)), torch.tensor([0, 1])).all())
