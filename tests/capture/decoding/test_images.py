import json
import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
import tifffile
import torch
from kornia.contrib import FaceDetector
from skimage import data

from pad.capture.cropping import square_window
from pad.capture.decoding.decoded_image import DecodedImage
from pad.data.images import read_image
from pad.errors import PadError
from pad.models.detectors.retinaface import RetinaFace, import_retinaface
from pad.models.detectors.yunet import YuNet
from tests.support import random_image, shared, write_image

CPU = torch.device("cpu")
ASTRONAUT, HER_FACE = DecodedImage(data.astronaut()).grey, np.array([180, 58, 271, 176])


@pytest.mark.parametrize(
    "name", ["basi0g08", "basn0g08", "basn0g16", "basn2c08", "basn3p08", "basn4a08", "basn4a16", "basn6a08"]
)
def test_pngsuite(name):
    image = read_image(shared(f"images/pngsuite/{name}.png"))
    rgba = np.reshape(json.loads(shared(f"images/pngsuite/{name}.json").read_text()), (32, 32, 4))
    assert image.dtype == (np.uint16 if name.endswith("16") else np.uint8)
    levels = image / np.iinfo(image.dtype).max * (65535 if rgba.max() > 255 else 255)
    np.testing.assert_allclose(levels, rgba[..., :3] @ [0.299, 0.587, 0.114], atol=1)


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_exif_orientation(orientation):
    upright, turned = (read_image(shared(f"images/exif/Portrait_{number}.jpg")) for number in (1, orientation))
    assert turned.shape == (1800, 1200)
    assert np.abs(turned.astype(int) - upright).mean() < 4


@pytest.mark.parametrize("dtype", ["uint16", "int16", "float32", "float64"])
def test_deep_tiffs_keep_their_levels(dtype, tmp_path):
    tifffile.imwrite(tmp_path / "a.TIF", pixels := random_image(0, dtype=dtype, high=16384))
    np.testing.assert_array_equal(read_image(tmp_path / "a.TIF"), pixels)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tiff", ".bmp"])
@pytest.mark.parametrize("share", [0, 0.5, 0.95])
def test_a_file_cut_short_is_an_error(suffix, share, tmp_path):
    file = write_image(tmp_path / f"a{suffix}", ASTRONAUT)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(PadError, match="cut short"):
        read_image(file)


def test_a_huge_image_is_refused_from_its_header(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 6000, 8, 0, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)))
    with pytest.raises(PadError, match="100 megapixels"):
        read_image(tmp_path / "a.png")


@pytest.mark.parametrize(
    ("box", "margin", "rows", "columns"),
    [
        ((40, 30, 60, 70), 0, (30, 70), (30, 70)),
        ((40, 30, 60, 70), 0.5, (20, 80), (20, 80)),
        ((-50, -50, 20, 30), 0, (0, 30), (0, 30)),
        ((0, 0, 200, 100), 0.1, (0, 100), (0, 200)),
    ],
)
def test_a_box_is_clipped_squared_and_grown(box, margin, rows, columns):
    assert square_window(np.array(box), (100, 200), margin) == (slice(*rows), slice(*columns))


@pytest.mark.usefixtures("yunet")
def test_yunet_finds_the_largest_face_at_any_size_and_depth():
    two = np.hstack([np.pad(ASTRONAUT[::2, ::2], ((0, 256), (0, 0))), ASTRONAUT])
    large, deep = cv2.resize(ASTRONAUT, (2300, 2300)), ASTRONAUT.astype(np.uint16) * 4 + 6000
    found = YuNet(CPU, None)([ASTRONAUT, np.zeros((480, 640), np.uint8), large, two, deep, random_image(0, (9, 700))])
    assert (found[1], found[5]) == (None, None)
    for box in (found[0][:4], found[2][:4] * 512 / 2300, found[3][:4] - [256, 0, 256, 0], found[4][:4]):
        np.testing.assert_allclose(box, HER_FACE, atol=14)


@pytest.mark.usefixtures("yunet")
def test_yunet_decodes_as_kornia_does():
    with torch.no_grad():
        (faces,) = FaceDetector(confidence_threshold=0.7)(torch.tensor(ASTRONAUT).float().expand(1, 3, -1, -1))
    np.testing.assert_allclose(YuNet(CPU, 512)([ASTRONAUT])[0], faces[0, [0, 1, 2, 3, -1]], atol=0.01)


def test_retinaface_in_batches_finds_what_the_package_finds_alone():
    package = import_retinaface()
    torch.manual_seed(0)
    network = package.retinaface_pth_model.RetinaFace().eval()

    class Eager(torch.nn.Module):
        """Random weights, with the few anchors that score highest made sure of a face."""

        def forward(self, images):
            outputs = list(network(images))
            for index in (0, 3, 6):
                faces = outputs[index][..., 2:]
                outputs[index] = (outputs[index] >= faces.amax((1, 2, 3), keepdim=True)).float()
            return outputs

    frames = [cv2.normalize(ASTRONAUT[top : top + 96, 150:278], None, 0, 255, cv2.NORM_MINMAX) for top in (40, 200)]
    detector = RetinaFace(CPU, 128, Eager())
    doubled = detector([np.kron(frame, np.ones((2, 2), np.uint8)) for frame in frames])
    for frame, box in zip(frames, doubled, strict=True):
        faces = package.detect_faces(np.dstack([frame] * 3), model=Eager(), allow_upscaling=False).values()
        largest = max((face["facial_area"] for face in faces), key=lambda b: (b[2] - b[0]) * (b[3] - b[1]))
        np.testing.assert_allclose(box[:4], 2 * np.array(largest))


@pytest.mark.skipif(
    not (Path.home() / ".deepface/weights/retinaface.pth").exists(), reason="RetinaFace's weights are not cached"
)
def test_retinaface_with_its_real_weights():
    np.testing.assert_allclose(RetinaFace(CPU, None)([ASTRONAUT])[0][:4], HER_FACE, atol=20)


def test_retinaface_without_its_weights_names_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("DEEPFACE_HOME", str(tmp_path))
    monkeypatch.setattr(import_retinaface().retinaface_pth_model, "WEIGHTS_URLS", [tmp_path.as_uri()])
    with pytest.raises(PadError, match=r"copy retinaface\.pth .* yunet"):
        RetinaFace(CPU, None)
