"""What many tests share."""

import resource
import sys
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import torch

from pad.capture.cropping import square_window
from pad.checkpoints.model import TrainedModel
from pad.config import load_config
from pad.config.data import modality_of
from pad.data.images import read_image
from pad.data.manifest.manifest import read_captures
from pad.train import train
from pad.train.build import build_data, build_task

ROOT = Path(__file__).parents[1]
PAD = [sys.executable, "-m", "pad"]
QUICK = ["trainer.accelerator=cpu", "wandb.mode=disabled", "run.report=false", "model.pretrained=false"]
ANY_RANKING = "data.allow=[inverted_ranking]"  # tiny models rank by chance, and tests export and calibrate them
TINY = {
    "nir": [
        *QUICK,
        ANY_RANKING,
        "model.backbone=test_efficientnet",
        "data.image_size=32",
        "data.batch_size=8",
        "trainer.max_epochs=2",
    ],
    "mwir": [*QUICK, ANY_RANKING, "data.image_size=56", "data.batch_size=8", "trainer.max_epochs=3"],
}
COPIES = {
    "re-encoded": (".jpg", 1, 1),
    "resized": (".png", 0.6, 1),
    "mirrored": (".png", 1, -1),
    "all": (".jpg", 1.5, -1),
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def shared(path):
    """A file of the third-party test data beside the checkout."""
    found = ROOT.parent / "shared" / "data" / path
    if not found.exists():
        pytest.skip(f"the test data {path} is not beside the checkout")
    return found


def tiny(recipe, manifest, *overrides):
    return load_config(recipe, [*TINY[recipe.partition("_")[0]], f"data.manifest={manifest}", *overrides])


def task_of(config):
    return build_task(config, modality_of(config))


def prepared(recipe, manifest, *overrides):
    data = build_data(tiny(recipe, manifest, *overrides))
    data.setup()
    return data


def train_tiny(recipe, manifest, folder, *overrides):
    return train(tiny(recipe, manifest, f"run.dir={folder}", *overrides))


def rows_of(manifest):
    """With absolute paths, so that an edited copy can lie anywhere."""
    rows = pd.read_csv(manifest, dtype=str, na_filter=False)
    return rows.assign(**{column: f"{manifest.parent}/" + rows[column] for column in rows.filter(regex="^path")})


def crops_of(manifest, margin=0.1):
    """Each row's (C, H, W) face, cut out and not resized."""
    rows = read_captures(manifest)
    frames = (np.stack([read_image(file) for file in files]) for files in rows.files)
    return [own[:, *square_window(box, own.shape[1:], margin)] for own, box in zip(frames, rows.boxes, strict=True)]


def saved(rows, path):
    rows.to_csv(path, index=False)
    return path


def write_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix.lower(), pixels)[1].tobytes())
    return path


def write_video(path, frames, layout="gray", codec="ffv1", turn=0, **options):
    """Frames are grey or RGB. A player would turn them anticlockwise by `turn` degrees."""
    import av  # only video tests need it

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, 10, width=frames[0].shape[1], height=frames[0].shape[0], pix_fmt=layout)
        stream.codec_context.options = options
        if turn:
            stream.set_display_rotation(turn)
        for frame in frames:
            source = layout if layout.startswith("gray") else "gray" if frame.itemsize == 1 else "gray16le"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24" if frame.ndim == 3 else source)))
        container.mux(stream.encode())
    return path


def with_plain_attacks(manifest, folder, mark=np.invert):
    """A copy in which attacks are marked, so that even a tiny network with random weights can learn them."""
    rows = rows_of(manifest)
    for index, path in rows["path"][rows["label"] != "bona_fide"].items():
        rows.loc[index, "path"] = str(write_image(folder / f"{index}.png", mark(read_image(path))))
    return saved(rows, folder / "manifest.csv")


def altered_copy(row, kind, folder):
    """A manifest's row, for a copy of its image."""
    suffix, scale, step = COPIES[kind]
    image = cv2.resize(read_image(row["path"]), None, fx=scale, fy=scale)[:, ::step]
    box = row[["x1", "y1", "x2", "y2"]].astype(float) * scale
    return pd.Series({**row, **box.astype(str), "path": str(write_image(folder / f"copy{suffix}", image))})


def scene(seed, side=32):
    """Smooth, lit and unlike any other seed's."""
    coarse = np.random.default_rng(seed).uniform(60, 190, (8, 8))
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC).clip(20, 230).astype(np.uint8)


def random_image(seed, shape=(40, 48), dtype=np.uint8, low=0, high=256):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


@contextmanager
def file_size_limit():
    """Gives a function after which no file can grow past a size, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def zero_bytes(path, start, length):
    """Overwrite bytes without changing the file's size, as a failing disk does."""
    np.memmap(path, mode="r+")[start : start + length] = 0


def assert_same_results(found, expected, tolerance=2e-3):
    """Lists of predictions, which may differ only in the rounding of their numbers."""
    assert [list(result) for result in found] == [list(result) for result in expected]
    for actual, reference in zip(found, expected, strict=True):
        assert actual["box"] == reference["box"]
        assert_same_results(actual.get("faces", []), reference.get("faces", []), tolerance)
        nested_fields = {"box": None, "faces": None}
        assert actual | nested_fields == pytest.approx(reference | nested_fields, abs=tolerance)


def weights_of(run):
    return TrainedModel.load(run.model, trust_code=True).scorer.state_dict()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}
