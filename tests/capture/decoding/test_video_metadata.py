"""The pixel format, display matrix and track list of a video file."""

import io
from itertools import product

import av
import numpy as np
import pytest
from PIL import Image

from pad.capture.decoding.videos import Video
from pad.errors import PadError
from tests.support import random_image, shared, write_video


def read_quadrant_levels(path):
    return next(iter(Video(path))).grey[24::48, 32::64].ravel()


def write_tracks(path, pixels, titles=("",), configure=lambda container, stream: None):
    codec = "png" if path.suffix == ".mp4" else "ffv1"
    with av.open(path, "w") as container:
        height, width = pixels.shape
        streams = [container.add_stream(codec, 10, width=width, height=height, pix_fmt="gray") for _ in titles]
        for stream, title in zip(streams, titles, strict=True):
            stream.metadata["title"] = title
            configure(container, stream)
        for stream in streams:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "gray")) + stream.encode())
    return path


def test_monochrome_h264_keeps_dark_levels():
    assert read_quadrant_levels(shared("failing/grey.mkv")).tolist() == [5, 16, 128, 250]


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "bits"),
    [
        ("a.mp4", "libx264", "gray", 8),
        ("a.avi", "libx264", "gray", 8),
        ("a.mpg", "libx264", "gray", 8),
        ("a.mkv", "libx264", "gray10le", 10),
        ("a.mkv", "libx265", "gray", 8),
        ("a.mkv", "libx265", "gray10le", 10),
        ("a.mkv", "libx265", "gray12le", 12),
    ],
)
def test_lossless_monochrome_video_keeps_every_level(name, codec, pixel_format, bits, tmp_path):
    frames = [random_image(seed, (40, 50), np.uint8 if bits == 8 else np.uint16, high=2**bits) for seed in range(3)]
    options = {"qp": "0"} if codec == "libx264" else {"x265-params": "lossless=1:log-level=none"}
    video = Video(write_video(tmp_path / name, frames, pixel_format, codec, **options))
    np.testing.assert_array_equal([image.grey for image in video], frames, strict=True)
    np.testing.assert_array_equal(next(video.read([2])).grey, frames[2], strict=True)


def test_mirrored_video():
    np.testing.assert_allclose(read_quadrant_levels(shared("failing/mirrored.mp4")), [100, 40, 220, 160], atol=2)


@pytest.mark.parametrize(("is_transposed", "x_sign", "y_sign"), list(product([False, True], [1, -1], [1, -1])))
def test_every_display_matrix(is_transposed, x_sign, y_sign, tmp_path):
    """ISO/IEC 14496-12 displays the pixel (x, y) at (x, y, 1) times the matrix."""
    pixels = random_image(0)
    linear = np.diag([x_sign, y_sign])[:: -1 if is_transposed else 1]
    matrix = np.diag([0, 0, 1 << 30])
    matrix[:2, :2] = linear << 16
    path = write_tracks(
        tmp_path / "a.mp4", pixels, configure=lambda _, stream: stream.set_display_matrix(matrix.ravel().tolist())
    )
    rows, columns = np.indices(pixels.shape).reshape(2, -1)
    displayed = np.column_stack([columns, rows]) @ linear
    displayed -= displayed.min(axis=0)
    expected = np.zeros(displayed.max(axis=0)[::-1] + 1, np.uint8)
    expected[displayed[:, 1], displayed[:, 0]] = pixels.ravel()
    np.testing.assert_array_equal(next(iter(Video(path))).grey, expected)


def test_several_tracks_are_rejected():
    message = r"2 video tracks: 0 \(ffv1 128 x 96 gray\), 1 \(.*ffmpeg -i \S*two-tracks.mkv -map 0:1 -c copy"
    with pytest.raises(PadError, match=message):
        Video(shared("failing/two-tracks.mkv"))


def test_track_titles_are_listed_in_any_encoding(tmp_path):
    path = write_tracks(tmp_path / "a.mkv", random_image(0), ["COLOR", "DEPTH", "IR#"])
    path.write_bytes(path.read_bytes().replace(b"IR#", b"IR\xe9"))
    with pytest.raises(PadError, match=r"0 \('COLOR'.* 1 \('DEPTH'.* 2 \('IR") as error:
        Video(path)
    assert str(error.value).encode()


def test_cover_art_is_not_a_track(tmp_path):
    Image.new("RGB", (16, 16)).save(cover := io.BytesIO(), "JPEG")
    path = write_tracks(
        tmp_path / "a.mkv",
        pixels := random_image(0),
        configure=lambda container, _: container.add_attachment("cover.jpg", "image/jpeg", cover.getvalue()),
    )
    with av.open(path) as container:
        assert len(container.streams.video) == 2
    np.testing.assert_array_equal([image.grey for image in Video(path)], [pixels])
