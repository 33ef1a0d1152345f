"""Filling the cache from videos: its speed against a plain loop, and its memory as the data grows."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

import av
import cv2
import numpy as np
import torch

from pad.capture.cropper import FRAMES_PER_VIDEO
from pad.capture.decoding.clips import evenly
from pad.data.images import read_image
from pad.datamodules import NIRDataModule
from pad.models.detectors.yunet import yunet_file
from pad.simulate import simulate
from pad.utils.hardware import keep_freed_memory
from scripts.bench.timing import at_most, isolated, versus

_LENGTH = 150  # five seconds
# By default, H.264 gives so short a video one key frame, and then nearly every frame must be decoded.
_KINDS = {
    "Motion JPEG, 1920 x 1080": ("avi", "mjpeg", "yuvj420p", (1920, 1080), {"qmin": "3", "qmax": "3"}, 12),
    "H.264, 1280 x 720, a key frame each second": ("mp4", "libx264", "yuv420p", (1280, 720), {"g": "30"}, 24),
    "H.264, 640 x 480, one key frame": ("mp4", "libx264", "yuv420p", (640, 480), {}, 48),
    "H.264, 1920 x 1080, one key frame": ("mp4", "libx264", "yuv420p", (1920, 1080), {"crf": "18"}, 12),
}


def against_plain_loop(folder: Path) -> Iterator[str]:
    if not yunet_file().exists():
        yield f"skipped: YuNet's weights are not at {yunet_file()}"
        return
    face = _face(folder)
    for number, (title, (suffix, *encoding, count)) in enumerate(_KINDS.items()):
        manifest = _copies(_write(folder / f"{number}.{suffix}", face, _LENGTH, *encoding), count)
        rounds = [
            (isolated(_ours, manifest, turn), *(isolated(_plain_loop, manifest, seeks) for seeks in (False, True)))
            for turn in range(2)
        ]
        (ours, found), *peers = np.median(rounds, axis=0).tolist()
        peer, peer_found = min(peers)
        yield versus(f"{count} videos in {title} (faces found: {found:.0f} and {peer_found:.0f})", ours, peer, 2)


def memory(folder: Path) -> Iterator[str]:
    face, encoding = _face(folder), ("libx264", "yuv420p", (640, 480), {"preset": "veryfast"})
    detector = "yunet" if yunet_file().exists() else "none"
    short, long = (_write(folder / f"{length}.mp4", face, length, *encoding) for length in (_LENGTH, 10 * _LENGTH))
    usual = isolated(_peak_megabytes, _copies(short, 30), detector)
    yield f"30 videos of {_LENGTH} frames: {usual:.0f} MB at peak"
    for title, manifest in (("ten times as long", _copies(long, 30)), ("ten times as many", _copies(short, 300))):
        yield at_most(title, isolated(_peak_megabytes, manifest, detector), round(1.1 * usual), " MB")


def _face(folder: Path) -> np.ndarray:
    return read_image(min(simulate("nir", folder / "faces", 1, 1).parent.glob("bona_fide/*/*.png")))


def _write(path: Path, face: np.ndarray, length: int, codec: str, layout: str, size: tuple, options: dict) -> Path:
    """A head that sways, under sensor noise."""
    scale, grain = size[1] / face.shape[0], np.random.default_rng(0).integers(0, 5, (8, *size[::-1]), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 30, options, width=size[0], height=size[1], pix_fmt=layout)
        for step in range(length):
            shift = (size[0] - scale * face.shape[1]) / 2 + 0.03 * size[0] * np.sin(step / 15)
            frame = cv2.warpAffine(face, np.array([[scale, 0, shift], [0, scale, 0]]), size, borderMode=1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(cv2.add(frame, grain[step % 8]), "gray")))
        container.mux(stream.encode())
    return path


def _copies(video: Path, count: int) -> Path:
    """A manifest of as many files. Each ends in other bytes, so that the cache cannot share their work."""
    folder = video.with_name(f"{video.stem}-{count}")
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}{video.suffix}").write_bytes(video.read_bytes() + bytes(number))
    rows = (f"{number}{video.suffix},p,live\n" for number in range(count))
    (folder / "m.csv").write_text("path,participant,label\n" + "".join(rows))
    return folder / "m.csv"


def _ours(manifest: Path, turn: int) -> tuple[float, int]:
    import kornia.models.yunet  # noqa: F401 (imports are left out on both sides)
    import torchvision  # noqa: F401

    keep_freed_memory()  # as the command does
    start = time.perf_counter()
    data = NIRDataModule(manifest, detector="yunet", cache_dir=manifest.parent / f"cache{turn}", accelerator="cpu")
    found = int(data.crops.acquired.sum())
    return time.perf_counter() - start, found


@torch.inference_mode()
def _plain_loop(manifest: Path, seeks: bool) -> tuple[float, int]:
    """It seeks to each frame or decodes its way there, detects at our size, and keeps its crops in memory."""
    import torchvision  # noqa: F401
    from kornia.contrib import FaceDetector

    start, crops = time.perf_counter(), []
    detector = FaceDetector(confidence_threshold=0.7)
    for line in manifest.read_text().splitlines()[1:]:
        video = cv2.VideoCapture(os.fspath(manifest.parent / line.partition(",")[0]))
        wanted = evenly(FRAMES_PER_VIDEO, int(video.get(cv2.CAP_PROP_FRAME_COUNT))).tolist()
        for number in wanted if seeks else range(wanted[-1] + 1):
            if seeks:
                video.set(cv2.CAP_PROP_POS_FRAMES, number)
            if video.grab() and number in wanted:
                frame = video.retrieve()[1]
                scale = 320 / max(frame.shape)
                small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
                boxes = detector(torch.from_numpy(small).permute(2, 0, 1)[None].float())[0][:1, :4]
                for x1, y1, x2, y2 in (boxes / scale).clamp(min=0).int().tolist():
                    face = cv2.cvtColor(frame[y1:y2, x1:x2], cv2.COLOR_BGR2GRAY)
                    crops.append(cv2.resize(face, (224, 224), interpolation=cv2.INTER_AREA))
    return time.perf_counter() - start, len(crops)


def _peak_megabytes(manifest: Path, detector: str) -> float:
    NIRDataModule(manifest, detector=detector, cache_dir=manifest.parent / "cache", accelerator="cpu").prepare_data()
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
