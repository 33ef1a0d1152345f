"""One ONNX file with the resizing, scaling, network, refusals and threshold inside."""

from collections.abc import Collection, Sequence
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torch.nn.functional as F
from google.protobuf.message import DecodeError
from torch import Tensor, nn

from pad.checkpoints.model import TrainedModel, checkpoint_file
from pad.checkpoints.parts import name_of
from pad.config.run import Run
from pad.data.cache.fingerprints import file_digest
from pad.data.checks.validation import find_inverted_ranking, settle
from pad.errors import PadError
from pad.inference.onnx_file import metadata_for, open_session
from pad.inference.onnx_model import describe
from pad.models.preprocessing import mend
from pad.models.refusal.validator import CropInfo
from pad.rates.probability import Probability
from pad.utils.files import FORMAT, write_whole
from pad.workflows.export.onnx_graph import FIRST_PREFIX, joined, trace

TOLERANCE = 0.02
_FINEST_STEP = 2.0**-9  # float16 and TF32 can tell 1 from 1 plus this, and bfloat16 cannot
_RESIZED = ("resized", "sides", "peaks", "is_blank", "defects")  # what the first part of the graph hands to the second
_OUTPUTS = ("score", "decision")
# The probes are no faces, and two refusals would agree whatever the network did. So these are compared, and dropped.
_INNER_VALUES = ("unguarded", "likeness")
_OUTCOME = "outcome"  # only for `pad predict`, since programs count on the file having two outputs
_MODEL_DIGEST = "pad_model"  # the metadata's key for the digest of the checkpoint
_PROBES = ((2, 0.8, 1.1), (1, 1.0, 1.0), (3, 1.73, 1.41), (5, 0.62, 0.71))  # batch, and sides as shares of the model's


class _ResizeStage(nn.Module):
    """Raw faces, in one tensor or in one for each stream -> `_RESIZED`.

    With `refuses_frames`, a whole frame counts as blank. `pad predict` checks that itself, since users can overrule it.
    """

    def __init__(self, model: TrainedModel, refuses_frames: bool = False) -> None:
        super().__init__()
        self.is_whole_frame = model.is_whole_frame if refuses_frames else None
        self.modality, self.recipe = model.modality, (model.depth, model.cropping)

    def forward(self, faces: list[Tensor]) -> tuple[Tensor, ...]:
        streams = faces if len(faces) > 1 else self.modality.separate(faces[0])
        crops, _, peaks, is_blank = self.modality.prepare(streams, *self.recipe)
        heights, widths = (torch.full_like(_first(peaks), side) for side in faces[0].shape[2:])
        if self.is_whole_frame:
            is_blank = is_blank | self.is_whole_frame(heights, widths)
        defects = torch.stack(self.modality.measure_defects(streams, overhang=0 * heights), 1)
        return crops, torch.minimum(heights, widths), peaks, is_blank, defects


class _ScoreStage(nn.Module):
    """`_RESIZED` -> scores and decisions. A refused crop scores NaN and is never accepted."""

    def __init__(self, model: TrainedModel) -> None:
        super().__init__()
        self.scorer = model.scorer.to(memory_format=torch.contiguous_format)
        # Not every runtime has float64. The first float32 at or above the threshold decides the same.
        exact = float(model.scorer.threshold)
        nearest = np.float32(exact)
        self.threshold = float(nearest if float(nearest) >= exact else np.nextafter(nearest, np.float32(np.inf)))

    def forward(self, resized: list[Tensor]) -> tuple[Tensor, ...]:
        """The outputs, the inner values and the outcome."""
        crops, sides, peaks, is_blank, defects = resized
        judged = self.scorer.judge(self.scorer.levels(crops), CropInfo(crops, sides, peaks, defects))
        is_refused = is_blank | _computes_coarsely(_first(peaks))
        is_scored = ~is_refused & (judged.outcomes < 1)
        # Not from the NaN: runtimes that optimise for speed do not all compare it as false.
        decision = is_scored & (judged.unguarded >= self.threshold)
        score = torch.where(is_refused, torch.nan, judged.scores)
        return score, decision, judged.unguarded, judged.likeness, judged.outcomes


class _PixelCorrection(nn.Module):
    """Whole frames without their faulty pixels, for a modality that mends them before it develops them."""

    def __init__(self, fault_size: float) -> None:
        super().__init__()
        self.fault_size = fault_size

    def forward(self, frames: list[Tensor]) -> Tensor:
        return mend(frames[0], self.fault_size)[0]


def _first(peaks: Tensor) -> Tensor:
    return peaks[:, 0] if peaks.ndim > 1 else peaks


def _computes_coarsely(peaks: Tensor) -> Tensor:
    """Whether the runtime rounds to bfloat16, as OpenVINO does unasked on newer CPUs. That flips decisions.

    The sum hangs on the input, so that no runtime can work it out beforehand.
    """
    one = (peaks.abs() + 2).clamp(max=1)[:, None]
    weights = torch.tensor([[1 + _FINEST_STEP, 1 + _FINEST_STEP], [-1, -1]])
    return (torch.cat([one, one], dim=1) @ weights).amin(1) < _FINEST_STEP / 2


def export(
    run: Path,
    output: Path,
    size: int | None = None,
    trust_code: bool = False,
    allowed: Collection[str] = (),
    overwrite: bool = False,
) -> float:
    """Write the file once onnxruntime has agreed with PyTorch. Returns their largest difference.

    With `size`, the file takes one crop of that side, and holds only plain operators of fixed shapes.
    `allowed` is `data.allow`, to which a run's own is added. Only `overwrite` replaces another model's file.
    """
    if output.suffix.lower() != ".onnx":
        raise PadError(f"{output} does not end in .onnx. Name the output so, such as model.onnx.")
    model = TrainedModel.load(run, trust_code)
    model.say_if_unguarded()
    if (run / "config.yaml").exists():
        allowed = [*allowed, *(Run(run).config.data.allow or ())]
    caveats = settle(find_inverted_ranking(run, model.validation_auc), allowed)
    provenance = {_MODEL_DIGEST: f"{file_digest(checkpoint_file(run)):016x}"}
    if output.exists() and not overwrite and _read_model_digest(output) != provenance[_MODEL_DIGEST]:
        raise PadError(f"{output} exists, and is not an export of {run}. Choose another --output, or add --overwrite.")
    if caveats:
        provenance["caveats"] = " ".join(caveats)
    if size and model.scorer.guard and size < (least := ceil(model.scorer.guard.least_side)):
        raise PadError(f"This model refuses faces under {least} pixels, so --size {size} would refuse all. Raise it.")
    refuses_frames = model.crop_shape is not None
    resizing, scoring = _ResizeStage(model, refuses_frames).eval(), _ScoreStage(model).eval()
    side = model.cropping.image_size
    any_size = [_probe(model, count, round(side * tall), round(side * wide)) for count, tall, wide in _PROBES]
    probes = [_probe(model, 1, size, size)] if size else any_size
    try:
        first = trace(resizing, {"crops": probes[0]}, _RESIZED, {} if size else {"crops": _free_axes()})
        resized = {FIRST_PREFIX + name: value for name, value in zip(_RESIZED, resizing([probes[0]]), strict=True)}
        free = {} if size else {name: {0: "batch"} for name in resized}
        second = trace(scoring, resized, (*_OUTPUTS, *_INNER_VALUES, _OUTCOME), free)
        is_special = size or refuses_frames or model.modality.stream_count > 1
        by_stream = _trace_by_stream(model, any_size[0]) if is_special else first
        mending = _trace_mending(model, any_size[0])
    except (torch.onnx.OnnxExporterError, onnx.defs.SchemaError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300]
        raise PadError(
            f"{name_of(model.parts['network'])} cannot be written as ONNX ({cause}). Use `pad predict`, or take "
            "operations that ONNX lacks, and branches on values, out of the network."
        ) from error
    graph = joined(first, second)
    difference = _largest_difference(model, graph, probes, by_stream, any_size[1])
    if not difference <= TOLERANCE:
        raise PadError(
            f"onnxruntime and PyTorch differ by {difference:.3g}, over the limit of {TOLERANCE}, so {output} was "
            "not written. Use `pad predict`, or train another network."
        )
    del graph.graph.output[len(_OUTPUTS) :]
    score, *_, outcome = second.graph.output
    ends = onnx.ModelProto(graph=onnx.GraphProto(input=second.graph.input, output=[score, outcome]))
    description = describe(model, by_stream.SerializeToString(), mending and mending.SerializeToString())
    first_part = len(first.graph.node), len(first.graph.initializer)
    for_predict = metadata_for(graph.graph, description, first_part, ends.SerializeToString())
    onnx.helper.set_model_props(graph, _metadata(model, size) | provenance | for_predict)
    write_whole(output, graph.SerializeToString())
    return difference


def _read_model_digest(path: Path) -> str | None:
    try:
        metadata = onnx.load(path, load_external_data=False).metadata_props
    except DecodeError:
        return None
    return {entry.key: entry.value for entry in metadata}.get(_MODEL_DIGEST)


def _free_axes(suffix: str = "") -> dict[int, str]:
    return {0: "batch", 2: f"height{suffix}", 3: f"width{suffix}"}


def _streams_of(model: TrainedModel, probe: Tensor) -> dict[str, Tensor]:
    """Of unequal sizes, as those of a camera may be."""
    streams = model.modality.separate(probe) if model.modality.stream_count > 1 else [probe]
    return {f"stream_{place}": own[..., place:, place:].contiguous() for place, own in enumerate(streams)}


def _trace_by_stream(model: TrainedModel, probe: Tensor) -> onnx.ModelProto:
    streams = _streams_of(model, probe)
    return trace(_ResizeStage(model).eval(), streams, _RESIZED, {name: _free_axes(f"_of_{name}") for name in streams})


def _trace_mending(model: TrainedModel, probe: Tensor) -> onnx.ModelProto | None:
    if not (model.modality.mends_whole_frames and model.cropping.correct_defective_pixels):
        return None
    frames = probe[:, :1].repeat(1, len(model.modality.columns), 1, 1)
    return trace(
        _PixelCorrection(model.modality.fault_size).eval(), {"frames": frames}, ["mended"], {"frames": _free_axes()}
    )


def _metadata(model: TrainedModel, size: int | None) -> dict[str, str]:
    modality, data = model.modality, model.cropping
    detector = "given boxes" if model.needs_boxes else data.detector
    margin, aspect, shift = data.effective_framing
    crop = (
        "Clip the face box to the image. Take a square about its centre, whose side is its longer side times "
        f"{1 + margin:g}, rounded and no larger than the image."
    )
    if data.framing:
        crop += f" Multiply its width by {aspect:g}, and move it down by {shift:g} times the box's longer side."
    crop += " Move it inside the image."
    if detector == "none":
        crop = "Take the whole image." + (f" If that is a frame and not a crop: {crop}" if data.framing else "")
    if data.rotate:
        crop = f"Turn the camera's frame clockwise by {data.rotate} degrees. {crop}"
    if modality.stream_count > 1:
        crop += " Do so in each stream, and bring the others to the size of the first."
    crop += f" Resize it to {size} x {size}, with antialiasing." if size else " Do not resize."
    if model.scorer.guard and size:
        crop += f" Refuse it if a side was under {ceil(model.scorer.guard.least_side)} pixels."
    channels = modality.channels
    shape = f"(1, {channels}, {size}, {size})" if size else f"(batch, {channels}, height, width)"
    return {
        "format": str(FORMAT),
        "modality": modality.name,
        "input": f"crops: float32 {shape}, {modality.frames}, in raw {model.depth.replace('+', ', ')} levels",
        "output": "score: higher is bona fide, NaN for a refused crop; decision: true for bona fide",
        "precision": "float32. In bfloat16 every crop is refused; in OpenVINO, set INFERENCE_PRECISION_HINT to f32",
        "crop": crop,
        "detector": detector,
        "margin": str(margin),
        "aspect": str(aspect),
        "shift": str(shift),
        "depth": model.depth,
        "image_size": str(data.image_size),
        "threshold": repr(float(model.scorer.threshold)),
    } | _probability(model.probability)


def _probability(probability: Probability | None) -> dict[str, str]:
    if probability is None:
        return {}
    numbers = {f"probability_{name}": repr(value) for name, value in probability._asdict().items()}
    return {"probability": probability.formula} | numbers


def _probe(model: TrainedModel, count: int, *shape: int) -> Tensor:
    """Smooth, faintly textured crops in the training data's range."""
    generator = torch.Generator().manual_seed(count)
    scene = F.interpolate(torch.rand(count, 1, 6, 6, generator=generator), shape, mode="bicubic")
    grain = torch.randn(count, model.modality.channels, *shape, generator=generator)
    return model.modality.example(scene, grain, model.scorer.levels, model.peaks)


@torch.no_grad()
def _largest_difference(
    model: TrainedModel, graph: onnx.ModelProto, probes: list[Tensor], by_stream: onnx.ModelProto, other_probe: Tensor
) -> float:
    """Between the inner values in onnxruntime and in PyTorch: of the file's graph, and after resizing by stream."""
    resizing, scoring = _ResizeStage(model), _ScoreStage(model)

    def inner_values(resized: Sequence[Any]) -> np.ndarray:
        return torch.stack(scoring([torch.as_tensor(own) for own in resized])[2:4]).numpy()

    session, differences = open_session(graph.SerializeToString()), []
    for crops in probes:
        score, decision, *inner = session.run([*_OUTPUTS, *_INNER_VALUES], {"crops": crops.numpy()})
        is_consistent = np.array_equal(decision, score.astype(float) >= model.threshold)
        differences.append(np.abs(inner - inner_values(resizing([crops]))).max() if is_consistent else np.inf)
    session, streams = open_session(by_stream.SerializeToString()), list(_streams_of(model, other_probe).values())
    feed = {own.name: face.numpy() for own, face in zip(session.get_inputs(), streams, strict=True)}
    differences.append(np.abs(inner_values(session.run(None, feed)) - inner_values(resizing(streams))).max())
    return float(np.max(differences))
