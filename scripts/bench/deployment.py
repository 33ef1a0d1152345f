"""The exported model, and `pad predict` on one crop and on a folder."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import timm
import torch

import pad
from pad.capture.cropping import square_window
from pad.data.images import read_image
from pad.data.manifest.manifest import read_captures
from pad.models.detectors.yunet import yunet_file
from pad.simulate import simulate
from pad.utils.hardware import keep_freed_memory
from scripts.bench.timing import PAD, command, in_turns, isolated, versus


def _trained(folder: Path) -> Path:
    manifest = simulate("nir", folder / "data", 5, 1)
    torch.save(timm.create_model("mobilenetv3_large_100").state_dict(), weights := folder / "weights.pth")
    # Weights make it a pretrained model, whose refusals run a second, frozen copy of the network.
    short = [f"model.weights={weights}", "trainer.max_steps=2", "run.report=false", "wandb.mode=disabled"]
    short.append("data.allow=[inverted_ranking]")  # after two steps from random weights, its AUC is chance
    command(*PAD, "train", "nir_paper", f"data.manifest={manifest}", f"run.dir={folder / 'run'}", *short)
    return folder / "run"


def _stock() -> torch.nn.Module:
    return timm.create_model("mobilenetv3_large_100", num_classes=1).eval()


@torch.inference_mode()
def exported(folder: Path) -> Iterator[str]:
    command(*PAD, "export", _trained(folder), "-o", folder / "model.onnx")
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    crop, stock, image = 255 * torch.rand(1, 1, 260, 260).numpy(), _stock(), torch.rand(1, 3, 224, 224)
    times = in_turns(lambda: session.run(None, {"crops": crop}), lambda: stock(image), rounds=50)
    yield versus("one image on one thread, ours with its resize and refusals", *times, 2, "ms")


def cold_start(folder: Path) -> Iterator[str]:
    run, file, crop = _trained(folder), folder / "model.onnx", folder / "crop.png"
    command(*PAD, "export", run, "-o", file)
    rows = read_captures(folder / "data" / "manifest.csv")
    frame = read_image(rows.files[0, 0])
    cv2.imwrite(str(crop), frame[square_window(rows.boxes[0], frame.shape, 0.1)])
    works = [partial(command, *PAD, "predict", model, crop, "--detector", "none") for model in (file, run)]
    if len(decisions := {work().split()[0] for work in works}) > 1:
        raise RuntimeError(f"The file and the run decide differently: {decisions}")
    times = in_turns(*works, warm_up=False)
    yield versus("one crop, start-up counted: `pad predict model.onnx` against `pad predict RUN`", *times, 5)


def folder(root: Path) -> Iterator[str]:
    if not yunet_file().exists():
        yield f"skipped: YuNet's weights are not at {yunet_file()}"
        return
    run, frames = _trained(root), root / "frames"
    frames.mkdir()
    for index, file in enumerate(sorted(simulate("nir", root / "new", 8, 4, seed=9).parent.rglob("*.png"))):
        cv2.imwrite(str(frames / f"{index}.jpg"), cv2.resize(cv2.imread(str(file)), (640, 480)))
    (ours, found), (peer, peer_found) = isolated(_ours, run, frames), isolated(_plain_loop, frames)
    yield versus(f"128 frames of 640 x 480 (faces found: {found} and {peer_found}), after imports", ours, peer, 2)


def _ours(run: Path, frames: Path) -> tuple[float, int]:
    keep_freed_memory()  # as the command does
    predictor, results = pad.load(run, "yunet", "cpu"), []
    (time,) = in_turns(lambda: results.append(predictor.predict(frames)), rounds=2)
    return time, sum(result.get("refusal") != "not_found" for result in results[-1])


@torch.inference_mode()
def _plain_loop(frames: Path) -> tuple[float, int]:
    """It too detects at half size."""
    from kornia.contrib import FaceDetector

    detector, stock, scores = FaceDetector(confidence_threshold=0.7), _stock(), {}

    def as_batch(image: np.ndarray, size: tuple[int, int]) -> torch.Tensor:
        return torch.from_numpy(cv2.resize(image, size)).permute(2, 0, 1)[None].float()

    def loop() -> None:
        for file in frames.iterdir():
            image = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB)
            for x1, y1, x2, y2 in (2 * detector(as_batch(image, (320, 240)))[0][:1, :4]).clamp(min=0).int().tolist():
                scores[file] = float(stock(as_batch(image[y1:y2, x1:x2], (224, 224)) / 255))

    return in_turns(loop, rounds=2)[0], len(scores)
