"""Each noise by its statistics, against NumPy, SciPy and scikit-image."""

import kornia.augmentation as K
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, optimize, stats
from skimage import data, draw, filters, transform, util

import pad.augment
from pad.augment import (
    NOISES,
    STANDARD_NOISES,
    Draws,
    NoiseAugmentation,
    RandomNoise,
    apply_noises,
    pick_noises,
    policies,
)
from pad.augment.exposure import gamma_for_mean
from pad.augment.lighting import soft_mask
from pad.augment.mixing import CLEAN, noise_named
from pad.errors import PadError
from scripts.bench.noise import DeviceTrace
from tests.support import needs_gpu

PHOTO = transform.resize(data.camera(), (224, 224)).astype(np.float32)
LIGHTING = NOISES[6:]


def draws(count):
    return Draws.from_keys(np.arange(count, dtype=np.uint64))


def noisy(name, image, count=8, severity=1.0):
    batch = torch.tensor(image, dtype=torch.float32).expand(count, 1, -1, -1)
    return apply_noises(batch, np.full(count, NOISES.index(name)), draws(count), severity)[:, 0].numpy()


def flat(level):
    return np.full((224, 224), level)


def mask_of(name, count=8, shape=(224, 224)):
    region = noise_named(name).sample(draws(count), *shape)["region"]
    return soft_mask(region, np.full(count, 2.0), torch.empty(count, 1, *shape))[:, 0].numpy()


@pytest.mark.parametrize("size", [224, 112])
def test_blur_is_scikit_images_gaussian_and_scales_with_the_image(size):
    image = PHOTO[:size, :size]
    for result, sigma in zip(noisy("blur", image), draws(8).uniform(0, 3, 5) * size / 224, strict=True):
        np.testing.assert_allclose(result, filters.gaussian(image, sigma, truncate=3.5), atol=1e-5)


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.3, 20))
def test_blur_is_scipys_at_any_shape_even_with_a_kernel_wider_than_the_image(height, width, sigma):
    batch = torch.rand(2, 3, height, width, generator=torch.manual_seed(0))
    blur = pad.augment.RandomBlur(sigma=min(sigma * 224 / min(height, width), 100))
    pixels = blur.sigma[0] * min(height, width) / 224
    reference = ndimage.gaussian_filter(batch.numpy(), pixels, mode="nearest", truncate=3.5, axes=(2, 3))
    np.testing.assert_allclose(blur(batch), reference, atol=1e-5)


def test_dark_noise_is_white_and_gaussian():
    for result, variance in zip(noisy("dark_noise", flat(0.5)), draws(8).uniform(0, 0.01, 0.03), strict=True):
        reference = util.random_noise(flat(0.5), "gaussian", rng=0, var=variance)
        assert stats.ks_2samp(result.ravel(), reference.ravel()).statistic < 0.015
        assert abs(np.corrcoef(result[:, 1:].ravel(), result[:, :-1].ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("photons", [0.05, 0.4, 1, 2, 5.5, 20, 100, 200.3, 255])
def test_shot_noise_has_poissons_moments_at_every_level(photons):
    counts = noisy("shot_noise", flat(photons / 255), 16).ravel().astype(float) * 255
    reference = np.minimum(np.random.default_rng(0).poisson(photons, 2_000_000), 255)
    assert counts.mean() == pytest.approx(reference.mean(), rel=0.02 if photons < 1 else 0.004)
    assert counts.var() == pytest.approx(reference.var(), rel=0.03)
    assert stats.skew(counts) == pytest.approx(stats.skew(reference), rel=0.03, abs=0.02)


def test_black_stays_black_under_shot_noise():
    assert not noisy("shot_noise", flat(0)).any()


def test_salt_and_pepper_changes_its_share_half_each():
    results = noisy("salt_and_pepper", flat(0.5), 32)
    assert set(np.unique(results)) == {0, 0.5, 1}
    np.testing.assert_allclose((results != 0.5).mean((1, 2)), draws(32).uniform(0, 0.003, 0.006), atol=0.0012)
    assert (results == 0).sum() == pytest.approx((results == 1).sum(), rel=0.12)


@pytest.mark.parametrize(("name", "low", "high"), [("under_exposure", 0.03, 0.15), ("over_exposure", 0.85, 0.9)])
@pytest.mark.parametrize("image", [PHOTO, PHOTO**3, PHOTO**0.4, np.random.default_rng(0).random((97, 131))])
def test_exposure_is_one_gamma_that_reaches_its_mean(name, low, high, image):
    results = noisy(name, image)
    np.testing.assert_allclose(results.mean((1, 2)), draws(8).uniform(0, low, high), atol=0.006)
    gamma = optimize.brentq(lambda gamma: (image**gamma).mean() - results[0].mean(), 1e-3, 500)
    np.testing.assert_allclose(results[0], image**gamma, atol=1e-3)


@given(st.floats(0.2, 20), st.floats(0.2, 20), st.floats(-4, 6))
def test_the_gamma_behind_any_mean_is_found(alpha, beta, log_gamma):
    pixels = np.random.default_rng(0).beta(alpha, beta, 512).astype(np.float32)
    target = np.mean(pixels.astype(float) ** np.exp(log_gamma))
    gamma = gamma_for_mean(torch.tensor(pixels)[None, None], torch.tensor([[target]], dtype=torch.float32), 1.0)
    if 0.01 < target < 0.99:
        assert gamma.item() == pytest.approx(np.exp(log_gamma), rel=2e-3)
    assert np.mean(pixels ** gamma.item()) == pytest.approx(target, abs=5e-4)


@pytest.mark.parametrize("name", ["blur", "dark_noise", "salt_and_pepper", "under_exposure", "over_exposure"])
def test_sixteen_bit_levels_stay_apart(name):
    ramp = (30_000 + np.arange(224)) / 65_535 * np.ones((224, 1))
    steps = noisy(name, ramp, 1)[0] - noisy(name, flat(30_000 / 65_535), 1)[0]
    assert (np.diff(np.median(steps, axis=0)) > 0).all()


@pytest.mark.parametrize(("name", "level"), [("under_exposure", 0.02), ("over_exposure", 0.95)])
def test_exposure_never_goes_the_other_way(name, level):
    np.testing.assert_allclose(noisy(name, flat(level)), level, atol=1e-6)


@pytest.mark.parametrize("name", LIGHTING)
@pytest.mark.parametrize(("level", "bright", "dark"), [(0.5, 0.6, 0.4), (0.7, 0.75, 0.56), (0.8, 0.8, 0.64)])
def test_lighting_levels_and_grain(name, level, bright, dark):
    results, mask = noisy(name, flat(level)), mask_of(name)
    assert results[mask == 1].mean() == pytest.approx(bright, abs=0.004)
    assert results[mask == 1].var() == pytest.approx(bright / 255, rel=0.05)
    assert results[mask == 0].mean() == pytest.approx(dark, abs=0.004)
    assert results[mask == 0].var() == pytest.approx(0.01 if name.endswith("shadow") else 0.001, rel=0.05)


@pytest.mark.parametrize("shape", [(224, 224), (224, 300)])
def test_regions_are_blurred_scikit_image_shapes(shape):
    height, width = shape
    rows, across = np.arange(height)[:, None] + 0.5, (np.arange(width) + 0.5) / width

    def below(heights):
        return rows > height * (heights[0] + (heights[1] - heights[0]) * across)

    for index in range(8):
        own = draws(8)[[index]]
        ellipse, point = np.zeros(shape), mask_of("point_source", shape=shape)[index]
        radii = own.uniform([1, 0], 0.05, 0.35)[0] * 224
        ellipse[draw.ellipse(*ndimage.center_of_mass(point), *radii, rotation=-own.uniform(2, 0, np.pi)[0])] = 1
        hard = {
            "point": ellipse,  # drawing it raises if it leaves the frame
            "streak": below(own.uniform([0, 1], 0.25, 0.75)[0]),
            "pipe": below(own.uniform([0, 1], 0.1, 0.33)[0]) & ~below(own.uniform([2, 3], 0.55, 0.67)[0]),
        }
        for kind, region in hard.items():
            source = mask_of(f"{kind}_source", shape=shape)[index]
            assert np.abs(source - filters.gaussian(region.astype(float), 2)).max() < 0.25
            np.testing.assert_allclose(mask_of(f"{kind}_shadow", shape=shape)[index], 1 - source, atol=1e-4)


@pytest.mark.parametrize("name", NOISES)
def test_severity_scales_the_effect(name):
    changes = [np.abs(noisy(name, PHOTO, 2, severity) - PHOTO).mean() for severity in (0, 0.5, 1, 2)]
    assert changes[0] == 0
    assert changes[0] < changes[1] < changes[2] < changes[3]


@given(
    st.sampled_from([1, 3]),
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from([0.0, 1.0, None]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.floats(0.01, 10),
)
def test_any_batch_comes_out_in_range_and_is_left_untouched(channels, height, width, fill, dtype, severity):
    batch = torch.rand(12, channels, height, width, generator=torch.manual_seed(0)).to(dtype)
    batch = batch if fill is None else batch.fill_(fill)
    before = batch.clone()
    result = apply_noises(batch, np.arange(12), draws(12), severity)
    assert (result.shape, result.dtype) == (batch.shape, dtype)
    assert ((result >= 0) & (result <= 1)).all()
    assert torch.equal(batch, before)


@pytest.mark.parametrize("severity", [1, 2, 10])
def test_an_image_that_no_gamma_can_move_comes_out_finite(severity):
    black_and_white = torch.rand(12, 1, 32, 32, generator=torch.manual_seed(0)).round()
    assert apply_noises(black_and_white, np.arange(12), draws(12), severity).isfinite().all()


def test_a_samples_noise_does_not_depend_on_its_batch():
    batch, noises = torch.rand(24, 1, 48, 48, generator=torch.manual_seed(0)), np.arange(24) % 12
    alone = [apply_noises(batch[[i]], noises[[i]], draws(24)[[i]]) for i in range(24)]
    differences = (apply_noises(batch, noises, draws(24)) - torch.cat(alone)).abs()
    assert (differences > 1e-5).float().mean() < 1e-4  # rounding can tip a photon


@pytest.mark.parametrize("picks", [[CLEAN] * 4, [7, CLEAN, 0, CLEAN]])
def test_clean_samples_come_back_exactly_and_in_their_places(picks):
    batch = 2 * torch.rand(4, 3, 9, 9, dtype=torch.float64, generator=torch.manual_seed(0))
    result = apply_noises(batch.contiguous(memory_format=torch.channels_last), np.array(picks), draws(4))
    assert (result == batch).flatten(1).all(1).tolist() == [pick == CLEAN for pick in picks]


def test_a_subclass_may_return_a_view_of_its_input_but_not_another_size():
    class Transposing(pad.augment.Noise):
        def sample(self, draws, height, width):
            return {}

        @staticmethod
        def render(images, values, draws, severity):
            return images.mT

    batch = torch.rand(3, 1, 8, 8)
    assert torch.equal(NoiseAugmentation([Transposing()])(batch), batch.mT)
    with pytest.raises(PadError, match="changes the image's size"):
        NoiseAugmentation([Transposing()])(batch[..., :5])


def test_noises_are_chosen_uniformly_with_probability_p():
    counts = np.bincount(pick_noises(draws(24_000), p=0.5) + 1)
    assert stats.chisquare(counts, [12_000] + [1000] * 12).pvalue > 0.001


def test_seed_rank_and_state_decide_the_draws(monkeypatch):
    batch, first = torch.tensor(PHOTO).expand(4, 1, -1, -1), NoiseAugmentation(seed=1)
    result, restored = first(batch), NoiseAugmentation(seed=1)
    assert torch.equal(result, NoiseAugmentation(seed=1)(batch))
    assert not torch.equal(result, NoiseAugmentation(seed=2)(batch))
    restored.load_state_dict(first.state_dict())
    assert torch.equal(following := first(batch), restored(batch))
    assert not torch.equal(following, result)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 1)
    assert not torch.equal(result, NoiseAugmentation(seed=1)(batch))


@pytest.mark.parametrize("name", NOISES)
def test_each_works_in_kornias_container(name):
    batch, mask = torch.tensor(PHOTO).expand(2, 1, -1, -1), torch.rand(2, 1, 224, 224).round()
    sequence = K.AugmentationSequential(RandomNoise(name), data_keys=["input", "mask"])
    result, same_mask = sequence(batch, mask)
    assert torch.equal(result, K.AugmentationSequential(NoiseAugmentation([name]))(batch))
    assert not torch.equal(result, batch)
    assert torch.equal(same_mask, mask)
    assert torch.equal(sequence(batch, mask, params=sequence._params)[0], result)


@pytest.mark.parametrize("noise", STANDARD_NOISES, ids=NOISES)
def test_each_has_a_kornia_class_that_gives_what_training_gives(noise):
    kind = getattr(pad.augment, f"Random{noise.name.title().replace('_', '')}")
    batch, mask = torch.tensor(PHOTO).expand(16, 1, -1, -1), torch.rand(16, 1, 224, 224).round()
    sequence = K.AugmentationSequential(own := kind(), data_keys=["input", "mask"])
    result, same_mask = sequence(batch, mask)
    picks = np.full(16, NOISES.index(noise.name))
    assert torch.equal(result, apply_noises(batch, picks, Draws(own._params["draws"].numpy())))
    assert torch.equal(same_mask, mask)
    assert torch.equal(sequence(batch, mask, params=sequence._params)[0], result)
    torch.manual_seed(0)
    for half in (kind(p=0.5), NoiseAugmentation([kind(p=0.5)])):
        assert 2 < (half(batch) == batch).flatten(1).all(1).sum() < 14
    assert len(kind(same_on_batch=True)(batch).unique(dim=0)) <= 2  # rounding can differ at a batch's end
    assert kind(keepdim=True)(batch[0]).shape == (1, 224, 224)


@pytest.mark.parametrize(
    ("noise", "measure", "expected"),
    [
        (pad.augment.RandomDarkNoise(variance=0.002), np.var, 0.002),
        (pad.augment.RandomShotNoise(photons=60), np.var, 0.5 / 60),
        (pad.augment.RandomSaltAndPepper(amount=0.2), lambda image: np.mean(image != 0.5), 0.2),
        (pad.augment.RandomUnderExposure(mean=0.3), np.mean, 0.3),
        (pad.augment.RandomOverExposure(mean=0.6), np.mean, 0.6),
        (pad.augment.RandomPointShadow(0.25, dark=0.2, variance=0), lambda image: np.mean(image < 0.3), np.pi / 16),
        (pad.augment.RandomStreakSource(0.2, bright=1.4, dark=1, variance=0), np.mean, 0.2 * 0.5 + 0.8 * 0.7),
        (pad.augment.RandomPipeShadow(0.1, 0.9, variance=0.004), lambda image: image[40:180].var(), 0.004),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_arguments_are_physical_alone_and_beside_the_standard_noises(noise, measure, expected):
    batch, noises = torch.full((13, 1, 224, 224), 0.5), (*STANDARD_NOISES, noise)
    mixed = apply_noises(batch, np.arange(13), draws(13), noises=noises)
    torch.testing.assert_close(mixed[:12], apply_noises(batch[:12], np.arange(12), draws(12)), atol=0.005, rtol=0)
    for image in (mixed[12], noise(batch[:1])[0]):
        assert measure(image[0].numpy()) == pytest.approx(expected, rel=0.05)


def test_the_blurs_sigma_is_an_argument():
    result = pad.augment.RandomBlur(sigma=1.5)(torch.tensor(PHOTO)[None, None])
    np.testing.assert_allclose(result[0, 0], filters.gaussian(PHOTO, 1.5, truncate=3.5), atol=1e-5)


def test_a_network_can_learn_from_the_result():
    torch.nn.Conv2d(1, 1, 3)(result := NoiseAugmentation()(torch.rand(4, 1, 8, 8))).sum().backward()
    assert not result.is_inference()


def test_mistakes_are_named():
    with pytest.raises(PadError, match="variance takes"):
        pad.augment.RandomDarkNoise(variance=(0.3, 0.1))
    with pytest.raises(PadError, match="Did you mean 'blur'"):
        NoiseAugmentation(["blurr"])
    with pytest.raises(PadError, match="floats"):
        NoiseAugmentation()(torch.zeros(1, 1, 8, 8, dtype=torch.uint8))
    with pytest.raises(PadError, match="needs one pick, from -1 to 11"):
        apply_noises(torch.zeros(2, 1, 8, 8), np.array([0, 12]), draws(2))


def test_baselines():
    batch = torch.full((16, 1, 32, 32), 0.5)
    np.testing.assert_allclose(
        policies.bsc(batch, draws(16)).mean((1, 2, 3)), draws(16).uniform(0, 0.3, 0.7), atol=1e-5
    )
    batch[..., :16] = 0
    moved = policies.geometric(batch, draws(16))
    is_flipped = moved[..., :16].sum((1, 2, 3)) > moved[..., 16:].sum((1, 2, 3))
    assert is_flipped.tolist() == (draws(16).uniform(2) < 0.5).tolist()


def test_a_warp_goes_where_pytorchs_affine_grid_does():
    batch, own = torch.rand(6, 2, 20, 31, generator=torch.manual_seed(0)), draws(6)
    angle, taken = np.radians(own.uniform(0, -15, 15)), own.uniform(1, 0.85, 1.15)
    flip, (right, down) = np.where(own.uniform(2) < 0.5, -1, 1), own.uniform([3, 4], -0.2, 0.2).T
    cos, sin = taken * np.cos(angle), taken * np.sin(angle)
    affine = torch.tensor(np.array([[flip * cos, -sin, right], [flip * sin, cos, down]])).permute(2, 0, 1).float()
    reference = F.grid_sample(batch, F.affine_grid(affine, batch.shape, align_corners=False), align_corners=False)
    torch.testing.assert_close(policies.geometric(batch, own), reference, atol=2e-5, rtol=0)


@pytest.mark.parametrize("count", [12, 120])
def test_the_mix_launches_few_operations_at_any_batch_size(count):
    images, picks = torch.empty(count, 1, 224, 224, device="meta"), np.arange(count) % 12
    apply_noises(images, picks, draws(count))  # fills the tables
    with DeviceTrace() as trace:
        apply_noises(images, picks, draws(count))
    assert trace.kernels <= 116


def test_the_host_never_reads_from_the_device():
    images = torch.empty(24, 1, 64, 64, device="meta")
    with DeviceTrace() as trace:
        apply_noises(images, np.arange(24) % 12, draws(24))
        assert (trace.waits, trace.kernels > 0) == (0, True)
        images.sum().item()
    assert trace.waits == 1


@needs_gpu
def test_a_gpu_gives_the_same_without_synchronising():
    batch, noises = torch.tensor(PHOTO).expand(24, 1, -1, -1), np.arange(24) % 12
    on_gpu = batch.cuda()
    apply_noises(on_gpu, noises, draws(24))
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = apply_noises(on_gpu, noises, draws(24))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (result.cpu() - apply_noises(batch, noises, draws(24))).abs().mean() < 1e-3
