"""Faulty pixels, other scales and coarse arithmetic must not change what the model sees."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage import data

import pad
from pad.augment import NOISES, Draws, apply_noises
from pad.capture.decoding.decoded_image import DecodedImage
from pad.data.images import read_image
from pad.errors import PadError
from pad.models.detectors.yunet import YuNet
from pad.ops.devices import full_precision
from pad.ops.functional import resize_by_products
from pad.train.build import build_data
from tests.support import crops_of, random_image, rows_of, saved, task_of, tiny, train_tiny, write_image


@pytest.fixture(scope="module")
def ten_bit(nir_manifest):
    return [crop[0].astype(np.uint16) * 4 for crop in crops_of(nir_manifest)]


def manifest_of(crops, nir_manifest, folder):
    paths = [write_image(folder / f"{index}.png", crop) for index, crop in enumerate(crops)]
    return saved(rows_of(nir_manifest)[["participant", "label"]].assign(path=paths), folder / "m.csv")


def with_pixels(image, level, places=((40, 40),)):
    image = image.copy()
    for place in places:
        image[..., *place] = level
    return image


def test_hot_pixels_change_neither_training_nor_prediction(ten_bit, nir_manifest, tmp_path):
    def levels(crops, name):
        module = build_data(tiny("nir", manifest_of(crops, nir_manifest, tmp_path / name), "data.detector=none"))
        module.setup()
        return float(module.levels.offset), float(module.levels.scale)

    assert levels([with_pixels(crop, 65535) for crop in ten_bit], "hot") == levels(ten_bit, "clean")
    predictor = pad.load(train_tiny("nir", tmp_path / "hot/m.csv", tmp_path / "run", "data.detector=none").folder)
    faults = [[(40, 40)], [(0, 0)], [(0, 50), (70, -1)], [(40, 40), (40, 41), (41, 40), (41, 41)]]
    images = [with_pixels(ten_bit[0], level, places) for level in (65535, 4095, 0) for places in faults]
    clean, *faulty = (result["score"] for result in predictor.predict([ten_bit[0], *images]))
    assert faulty == pytest.approx([clean] * len(images), abs=0.01)
    assert "another bit depth" in predictor.predict(ten_bit[0] * 16)[0]["error"]


@pytest.mark.parametrize("level", [0, 16383, 65535])
def test_a_faulty_pixel_does_not_look_polarized(mwir_run, mwir_manifest, level):
    row = rows_of(mwir_manifest).iloc[0]
    frames, box = np.stack([read_image(file) for file in row.iloc[:4]]), row[["x1", "y1", "x2", "y2"]].to_numpy(float)
    clean, faulty = pad.load(mwir_run.folder).predict([frames, with_pixels(frames, level, [(128, 160)])], [box, box])
    assert faulty["score"] == pytest.approx(clean["score"], abs=0.02)


@pytest.mark.usefixtures("yunet")
def test_a_hot_pixel_does_not_hide_the_face_from_the_detector():
    frame = DecodedImage(data.astronaut()).grey.astype(np.uint16)
    clean, hot = YuNet(torch.device("cpu"), None)([frame, with_pixels(frame, 65535, [(400, 400)])])
    np.testing.assert_allclose(hot, clean, atol=1)


@pytest.mark.parametrize(("factor", "every"), [(4, 10), (64, 10), (0.25, 10), (16, 2), (64, 1000)])
def test_files_on_another_scale_are_named(ten_bit, nir_manifest, tmp_path, cli, factor, every):
    crops = [crop if index % every else (crop * factor).astype(np.uint16) for index, crop in enumerate(ten_bit)]
    manifest = manifest_of(crops, nir_manifest, tmp_path)
    with pytest.raises(PadError, match=r"on another scale.*row 2 \(.*0\.png") as error:
        build_data(tiny("nir", manifest, "data.detector=none")).setup()
    assert str(error.value) in cli("check", manifest, status=2).err


def test_check_and_training_agree_on_what_is_blank(ten_bit, nir_manifest, tmp_path, cli):
    noise = np.random.default_rng(0).normal(size=(120, 120))
    blanks = [0 * noise + 500, random_image(0, high=9), 64 + 8 * noise, 1000 + 60 * noise, with_pixels(0 * noise, 900)]
    manifest = manifest_of([*map(np.uint16, blanks), *ten_bit[5:]], nir_manifest, tmp_path)
    assert np.flatnonzero(~build_data(tiny("nir", manifest, "data.detector=none")).crops.acquired).tolist() == [
        *range(5)
    ]
    assert (
        "5 rows will count as failures to acquire, since the image is flat or unlit: 2, 3, 4, 5, 6."
        in cli("check", manifest).out
    )


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_vit"])
def test_mixed_precision_keeps_every_level_of_a_12_bit_image(nir_manifest, backbone):
    network = task_of(tiny("nir", nir_manifest, f"model.backbone={backbone}")).network.eval()
    first, seen = next(layer for layer in network.modules() if isinstance(layer, torch.nn.Conv2d)), []
    first.register_forward_hook(lambda _layer, _input, output: seen.append(output[:, 0, 1, 1]))
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert network(torch.linspace(0, 1, 4096).view(-1, 1, 1, 1).expand(-1, 1, 32, 32)).dtype == torch.bfloat16
    assert len(seen[0].unique()) == 4096


class RoundedProducts(torch.overrides.TorchFunctionMode):
    """What a GPU does to matrix products and convolutions while its switches allow TF32."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, backends = getattr(function, "__name__", ""), torch.backends
        switch = backends.cudnn.conv if name == "conv2d" else backends.cuda.matmul
        if name in ("bmm", "matmul", "conv2d") and switch.fp32_precision == "tf32":
            arguments = [
                *((own.contiguous().view(torch.int32) & -0x2000).view(torch.float32) for own in arguments[:2]),
                *arguments[2:],
            ]
        return function(*arguments, **(options or {}))


@pytest.fixture
def tf32():
    matmul = torch.backends.cuda.matmul  # convolutions allow it by default
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    yield
    matmul.fp32_precision = before


@pytest.mark.usefixtures("tf32")
def test_tf32_changes_no_noise():
    images = torch.rand(24, 1, 96, 96, generator=torch.Generator().manual_seed(0))
    noises, draws = np.arange(24) % len(NOISES), Draws.from_generator(np.random.default_rng(0), 24)
    exact = apply_noises(images, noises, draws), images @ images
    with RoundedProducts():
        assert torch.equal(apply_noises(images, noises, draws), exact[0])
        assert not torch.equal(images @ images, exact[1])


@pytest.mark.usefixtures("tf32")
def test_the_host_programs_precision_is_suspended_and_given_back():
    with full_precision(torch.device("cuda")), full_precision(torch.device("cuda")):
        assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"


@given(height=st.integers(1, 90), width=st.integers(1, 90), size=st.integers(4, 64))
def test_the_resize_in_the_onnx_file_is_pillows(height, width, size):
    image = random_image(0, (height, width), np.float32)
    expected = Image.fromarray(image).resize((size, size), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(resize_by_products(torch.from_numpy(image)[None, None], size)[0, 0], expected, atol=0.01)
