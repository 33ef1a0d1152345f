import json
from itertools import permutations

import cv2
import numpy as np
import pytest
import torch
from scipy import ndimage
from skimage import data

from pad.capture import registration
from pad.data.images import read_image
from pad.labels import MIN_CONSISTENCY
from pad.polarization import RegistrationError, aolp, demosaic, dolp, register, stokes
from pad.polarization.parameters import consistency
from tests.support import random_image, shared

SCENE = 2000 + 8 * ndimage.gaussian_filter(data.camera()[::2, ::2].astype(float), 1.2)
ROWS, COLUMNS = np.indices(SCENE.shape)


@pytest.mark.parametrize("name", ["fruits", "camera"])
def test_real_captures_agree_with_polanalyser(name):
    folder = shared(f"polarization/{name}")
    expected = json.loads((folder / "expected.json").read_text())
    frames = torch.tensor(np.stack([read_image(folder / f"{name}_{angle:03}.png") for angle in (0, 45, 90, 135)]))
    s0, s1, s2 = stokes(frames).double()
    assert [s1.mean(), s2.mean()] == pytest.approx([expected["mean"]["S1"], expected["mean"]["S2"]])
    unclipped = (s1.hypot(s2) / s0).nan_to_num(0, 0)
    assert unclipped.mean() == pytest.approx(expected["mean_dolp_if_S0_is_I0_plus_I90_not_polanalyser"])
    torch.testing.assert_close(dolp(frames)[0], unclipped.clamp(max=1).float())
    for pixel in expected["pixels"]:
        difference = float(aolp(frames)[0, pixel["row"], pixel["col"]]) - pixel["AoLP"]
        assert np.sin(difference) * pixel["DoLP"] == pytest.approx(0, abs=1e-5)


def test_gradients_are_right_and_finite_where_there_is_no_light():
    frames = (1 + 0.3 * torch.rand(2, 4, 3, 3, dtype=torch.float64, generator=torch.manual_seed(0))).requires_grad_()
    assert all(torch.autograd.gradcheck(function, frames) for function in (stokes, dolp, aolp))
    for level in (0.0, 5.0):
        flat = torch.full((4, 2, 2), level, requires_grad=True)
        (total := dolp(flat).sum() + aolp(flat).sum()).backward()
        assert total == 0
        assert flat.grad.isfinite().all()


def test_the_dark_level_is_removed():
    frames = torch.tensor([130.0, 120, 110, 120]).view(4, 1, 1)
    assert dolp(frames, dark_level=100) == 0.5
    assert dolp(frames, dark_level=200) == 0


def moved_capture(seed, polarization=0.0, noise=2.0):
    rng, frames, motions = np.random.default_rng(seed), [], []
    patch = (np.hypot(ROWS - 110, COLUMNS - 120) < 55) | (COLUMNS > 200)
    for index in range(4):
        motion = cv2.getRotationMatrix2D((128, 128), rng.uniform(-1.5, 1.5), 1) + np.pad(
            rng.uniform(-5, 5, (2, 1)), ((0, 0), (2, 0))
        )
        motions.append(motion if index else np.eye(2, 3))
        back = cv2.invertAffineTransform(motions[-1])
        scene = SCENE * (1 + polarization * patch * np.cos(index * np.pi / 2 + 0.5))
        frames.append(ndimage.affine_transform(scene, back[::-1, 1::-1], back[::-1, 2], mode="nearest"))
    return np.stack(frames) + rng.normal(0, noise, (4, *SCENE.shape)), np.stack(motions)


def error(found, motions):
    points = np.stack([COLUMNS, ROWS, np.ones_like(ROWS)]).reshape(3, -1)[:, ::97]
    return np.linalg.norm((found.transforms.numpy() - motions) @ points, axis=1).mean(1).max()


@pytest.mark.parametrize("polarization", [0, 0.3])
@pytest.mark.parametrize("convert", [lambda x: (x / 24).astype(np.uint8), np.uint16, lambda x: np.float32(x / 1e4)])
def test_known_motions_are_found_whatever_the_depth_and_polarization(convert, polarization):
    captures = (moved_capture(seed, polarization) for seed in range(5))
    errors = [error(register(torch.from_numpy(convert(frames))), motions) for frames, motions in captures]
    assert np.median(errors) < 0.05
    assert max(errors) < 0.1


def test_large_frames_are_aligned_as_well():
    frames, motions = moved_capture(0)
    large = np.stack([cv2.pyrUp(cv2.pyrUp(frame)) for frame in frames])
    found = register(torch.from_numpy(large + np.random.default_rng(0).normal(0, 3, large.shape)))
    assert error(found._replace(transforms=found.transforms / torch.tensor([1, 1, 4])), motions) < 0.05


@pytest.mark.parametrize("name", ["fruits", "camera"])
def test_real_polarized_scenes_that_did_not_move_stay(name):
    frames = [read_image(shared(f"polarization/{name}/{name}_{angle:03}.png")) for angle in (0, 45, 90, 135)]
    found = register(torch.from_numpy(np.stack(frames)))
    assert error(found, np.eye(2, 3)) < 0.9  # their angles come from a mosaic, and lie up to 0.71 px apart


def test_without_keypoints_intensities_suffice(monkeypatch):
    monkeypatch.setattr(registration, "_keypoints", lambda _: (np.empty((0, 2)), None))
    frames, motions = moved_capture(0)
    assert error(register(torch.from_numpy(frames)), motions) < 0.05


def test_empty_borders_become_neither_polarization_nor_edges():
    frames = torch.from_numpy(moved_capture(1, noise=0)[0])
    aligned = register(frames).frames
    assert torch.equal(aligned[0], frames[0].float())
    assert dolp(aligned).max() < 0.005 < 0.1 < dolp(frames).max()
    evenly_polarized = register(frames * torch.tensor([1.2, 1, 0.8, 1])[:, None, None]).frames
    np.testing.assert_allclose(dolp(evenly_polarized), 0.2, atol=0.005)


@pytest.mark.parametrize("stranger", [np.zeros_like(SCENE), random_image(0, SCENE.shape, float), SCENE[::-1]])
def test_an_unrelated_frame_is_not_aligned(stranger):
    with pytest.raises(RegistrationError, match="135 degree"):
        register(torch.from_numpy(np.stack([SCENE, SCENE, SCENE, stranger])))


def test_a_ramp_seen_through_a_mosaic_is_not_polarized():
    ramp = 100 + 3.0 * ROWS + 2 * COLUMNS
    assert dolp(torch.from_numpy(demosaic(ramp)))[:, 2:-2, 2:-2].max() < 1e-6
    assert demosaic(np.tile([[90, 45], [135, 0]], (4, 4))).mean((1, 2)).tolist() == [0, 45, 90, 135]


@pytest.mark.parametrize("name", ["fruits", "camera"])
def test_real_captures_are_consistent_only_in_orders_that_keep_dolp(name):
    frames = [read_image(shared(f"polarization/{name}/{name}_{angle:03}.png")) for angle in (0, 45, 90, 135)]
    orders = list(permutations(range(4)))
    found = consistency(torch.from_numpy(np.float32(frames))[torch.tensor(orders)]) >= MIN_CONSISTENCY
    assert found.tolist() == [order[0] % 2 == order[2] % 2 for order in orders]
