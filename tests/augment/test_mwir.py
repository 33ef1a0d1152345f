import numpy as np
import pytest
import torch
from scipy import ndimage

from pad.augment import Draws, mwir
from pad.polarization import dolp, stokes

FRAMES = 1000 + 100 * torch.rand(3, 4, 40, 50, generator=torch.manual_seed(0))
DRAWS = Draws.from_keys(np.arange(3, dtype=np.uint64))


def test_a_mirror_changes_the_sign_of_s2_and_keeps_dolp():
    mirrored = mwir.mirror(FRAMES)
    torch.testing.assert_close(stokes(mirrored), stokes(FRAMES).flip(-1) * torch.tensor([1, 1, -1])[:, None, None])
    torch.testing.assert_close(dolp(mirrored), dolp(FRAMES).flip(-1))


@pytest.mark.parametrize("slip", [0.3, 1.7])
def test_each_frame_slips_on_its_own(slip):
    result = mwir.frame_noise(FRAMES, DRAWS, 0, 0, slip).flatten(0, 1)
    shifts = DRAWS.uniform(range(8), -slip, slip).reshape(-1, 2)
    for frame, moved, (x, y) in zip(FRAMES.flatten(0, 1), result, shifts, strict=True):
        np.testing.assert_allclose(moved, ndimage.shift(frame, (-y, -x), order=1, mode="nearest"), atol=0.01)


def test_gain_spares_the_dark_level_and_noise_is_in_counts():
    gains = (mwir.frame_noise(FRAMES, DRAWS, 0, 0.01, 0, dark_level=500) - 500) / (FRAMES - 500)
    assert gains.std((2, 3)).max() < 1e-6 < 0.005 < (gains - 1).abs().max() < 0.01
    assert (mwir.frame_noise(FRAMES, DRAWS, 3, 0, 0) - FRAMES).std() == pytest.approx(3, rel=0.03)
