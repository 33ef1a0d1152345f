import cv2
import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from pad.errors import PadError
from pad.models import gradient_block_max
from pad.models.levels import PolarizationLevels
from pad.simulate import mwir, nir, simulate
from pad.simulate.head import Head, Person
from scripts.probe_simulators import cheek_contrast, cropped
from tests.support import contents, write_image


@pytest.mark.parametrize("simulator", [nir, mwir])
def test_brightness_alone_does_not_tell_the_classes_apart(simulator):
    rng, kinds, levels = np.random.default_rng(0), np.arange(64) % len(simulator.PRESENTATIONS), []
    for index, kind in enumerate(kinds):
        images, (x1, y1, x2, y2), _ = simulator.render(Person.draw(rng), simulator.PRESENTATIONS[kind], index // 4, rng)
        levels.append(images[0][y1:y2, x1:x2].mean())
    assert 0.25 < roc_auc_score(kinds == 0, levels) < 0.75


def test_polarization_rises_with_index_and_falls_with_roughness():
    skin, denser, smoother, head_on = mwir.emitted_polarization(
        *np.array([[0.5, 0.5, 0.5, 1], [1.4, 1.5, 1.4, 1.4], [0.3, 0.3, 0.2, 0.3]])
    )
    assert min(denser, smoother) > skin > head_on == pytest.approx(0)


def nir_crop(person, presentation, rng):
    images, box, _ = nir.render(person, presentation, 0, rng)
    return cropped(images, box, 0.1, 112)[0]


def test_the_amount_of_texture_is_a_trait_of_a_person_and_does_not_tell_the_classes_apart():
    rng = np.random.default_rng(0)
    shown = ("bona_fide", "bona_fide", "spandex", "spandex")
    people = [Person.draw(rng) for _ in range(20)]
    contrast = np.array([[cheek_contrast(nir_crop(person, own, rng)) for own in shown] for person in people])
    alike = np.corrcoef(contrast.T)
    assert min(alike[0, 1], alike[2, 3]) > 0.7
    assert 0.2 < roc_auc_score([1, 1, 0, 0] * len(people), contrast.ravel()) < 0.8


def test_a_pattern_moves_with_the_face():
    person, samples = Person.draw(np.random.default_rng(0)), []
    places = np.random.default_rng(0).uniform(-0.4, 0.4, (40, 2))
    for pose in (1, 2):
        head = Head(person, np.random.default_rng(pose), nir.SHAPE, turn=0.3)
        pattern = head.pattern(np.random.default_rng(0), 4)
        samples.append([pattern.flat[np.hypot(head.u - u, head.v - v).argmin()] for u, v in places])
    assert np.corrcoef(samples)[0, 1] > 0.95


@pytest.fixture(scope="module")
def thermal():
    """Eight people as (presentation, person, angle, 196, 196), each with and without a mask in one pose."""
    people = [Person.draw(np.random.default_rng([0, number])) for number in range(8)]
    made = [
        mwir.ideal_frames(person, presentation, True, np.random.default_rng(person.seed))
        for presentation in mwir.PRESENTATIONS
        for person in people
    ]
    return torch.from_numpy(np.stack([cropped(*own, 0, 196) for own in made])).unflatten(0, (2, -1))


def test_the_papers_t_brings_out_the_eye_holes_of_a_mask_and_not_real_eyes(thermal):
    (levels := PolarizationLevels()).fit(thermal.flatten(0, 1))
    passed = gradient_block_max(255 * levels(thermal.flatten(0, 1))).view(2, -1, 14, 14) >= 2.5 * 77
    real, masked = passed[..., 4:7, 4:10].float().mean((2, 3))
    assert (masked > real).all()
    assert masked.mean() > 0.6 > 0.4 > real.mean()


def test_a_mask_blurs_its_wearers_heat_pattern(thermal):
    cheeks = thermal.mean(2)[..., 100:125, 58:72].flatten(0, 1).numpy()
    detail = np.reshape([cv2.Laplacian(own, cv2.CV_32F, ksize=5)[2:-2, 2:-2].std() for own in cheeks], (2, -1))
    assert np.median(detail[1] / detail[0]) < 0.4


def test_a_real_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.csv").write_text("path,participant,label\n")
    with pytest.raises(PadError, match="not simulated"):
        simulate("nir", tmp_path)


def test_repeating_and_extending_equals_a_fresh_simulation(tmp_path):
    for participant_count, frame_count in ((1, 1), (1, 1), (2, 1), (2, 2)):
        simulate("nir", tmp_path / "extended", participant_count, frame_count)
        min(tmp_path.glob("extended/*/*/*.png")).unlink()
    directories = [simulate("nir", tmp_path / name, 2, 2).parent for name in ("extended", "fresh")]
    extended, fresh = ({path.relative_to(root): data for path, data in contents(root).items()} for root in directories)
    assert extended == fresh


@pytest.mark.parametrize("change", ["cell", "deleted row", "image", "image without manifest", "seed", "fewer"])
def test_simulating_again_loses_nothing(change, tmp_path):
    manifest = simulate("nir", tmp_path, 2, 1)
    lines, image = manifest.read_text().splitlines(keepends=True), max(tmp_path.glob("*/*/*.png"))
    if change == "cell":
        manifest.write_text("".join(lines).replace(",sim0-01,", ",anna,"))
    elif change == "deleted row":
        manifest.write_text("".join(lines[:-1]))
    elif change.startswith("image"):
        write_image(image, 255 - cv2.imread(str(image), cv2.IMREAD_UNCHANGED))
    if change == "image without manifest":
        manifest.unlink()
    before = contents(tmp_path)
    with pytest.raises(PadError, match=f"{image if change.startswith('image') else manifest} differs"):
        simulate("nir", tmp_path, 1 if change == "fewer" else 3, 1, seed=int(change == "seed"))
    assert contents(tmp_path) == before
