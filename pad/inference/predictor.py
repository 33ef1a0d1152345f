"""Deciding on new images exactly as the evaluation did."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress, groupby, islice
from statistics import mode
from typing import Any, NamedTuple

import numpy as np

from pad.capture.cropper import Cropper, Detector
from pad.capture.cropping import Cropping
from pad.capture.records import Capture, Crop
from pad.errors import PadError
from pad.inference.inputs import ManifestReader, PredictionInput, items_of
from pad.inference.model import InferenceModel
from pad.labels import ATTACK, BONA_FIDE, NO_FACE, OUTCOMES, REFUSALS, TURNS
from pad.rates.videos import SUSPECT_REFUSALS, compute_deciding_rank, has_enough_frames

ERROR = "error"
_MIN_RELATIVE_SIDE = 0.5  # a smaller face than this fraction of the largest is a bystander, and has no say


class Prediction(NamedTuple):
    """Of one face. That of a frame is its deciding face's, with all of them in `faces`."""

    score: float | None = None
    refusal: str = ""  # a key of REFUSALS
    error: str | None = None  # what is wrong with the input
    box: tuple[float, ...] | None = None
    faces: tuple[Any, ...] = ()  # an `Prediction` for each


class Predictor:
    """A run's model or an ONNX file, with its own detector, crop, range and threshold. `pad.load` makes one."""

    def __init__(
        self,
        model: InferenceModel,
        build_detector: Callable[[Cropping], Detector],
        read_manifest: ManifestReader,
        detector: str | None = None,
        rotate: int | None = None,
    ) -> None:
        """The two functions are called only for inputs that need them, so their libraries may be imported late."""
        self.model, self._read_manifest = model, read_manifest
        self.threshold = self.model.threshold
        self.model.say_if_unguarded()
        self._choices, cropping = self.model.modality.detectors, self.model.cropping
        if detector is not None:
            if detector not in self._choices:
                raise PadError(f"'{detector}' is not a detector for this model. Choose {' or '.join(self._choices)}.")
            cropping = cropping._replace(detector=detector)
        if rotate is not None:
            if rotate not in TURNS:
                raise PadError(f"{rotate} degrees is no quarter turn. Rotate by 0, 90, 180 or 270.")
            cropping = cropping._replace(rotate=rotate)
        self._needs_boxes = self.model.needs_boxes and detector is None
        self._expects_crops = detector is None
        self._cropper = Cropper(self.model.modality, cropping, build_detector, keeps_all_faces=True)

    def predict(self, images: Any, boxes: Sequence[Any] | None = None) -> list[dict[str, Any]]:
        """A `{path, score, probability, decision, box, faces}` for each image, capture or video.

        `images` is one input or a list of them: a file, folder, video or manifest, or an array in raw levels
        (grey or RGB; (4, H, W) for MWIR). For a model of several streams, one input is a mapping from each stream's
        name to its file or array. `boxes` has an (x1, y1, x2, y2) or None for each. What the model
        refuses gets the decision `no_face`, a `refusal` and a `reason`. What cannot be read gets the decision
        `error`, and says why under `error`.

        `faces` has the box, score, probability and decision of every face, and `box` is that of the face that decided.
        A frame is bona fide only if all faces of at least half the largest one's side are.
        """
        return list(self.stream(self.items(images, boxes)))

    def items(self, images: Any, boxes: Sequence[Any] | None = None) -> list[PredictionInput]:
        items = items_of(images, boxes, self.model.modality, self._read_manifest)
        if self._needs_boxes and any(item.capture.box is None and not item.capture.error for item in items):
            raise PadError(
                "This model was trained from given boxes, so it has no detector of its own. Give boxes (in a "
                f"manifest), or choose one with --detector: {' or '.join(self._choices)} (none takes the whole image)."
            )
        return items

    def stream(self, items: Sequence[PredictionInput]) -> Iterator[dict[str, Any]]:
        """Results one by one, with only a few frames in memory."""
        owners: list[int] = []

        def captures() -> Iterator[Capture]:
            for index, item in enumerate(items):
                for capture in item.captures():
                    owners.append(index)
                    yield capture

        outcomes = enumerate(self._cropper(captures(), self._score_frames))
        for index, own in groupby(outcomes, key=lambda numbered: owners[numbered[0]]):
            yield self._decide(items[index], [outcome for _, outcome in own])

    def _score_frames(self, crops: list[Crop]) -> list[Prediction]:
        outcomes = iter(self._score_faces([face for crop in crops for face in (crop, *crop.other_faces)]))
        return [self._combine_faces(list(islice(outcomes, 1 + len(crop.other_faces)))) for crop in crops]

    def _combine_faces(self, faces: list[Prediction]) -> Prediction:
        """An attack decides before a refused face, and a refused face before the lowest accepted score."""
        if faces[0].box is None:
            return faces[0]
        boxes = np.array([face.box for face in faces])
        sides = (boxes[:, 2:] - boxes[:, :2]).max(1)
        candidates = compress(faces, sides >= _MIN_RELATIVE_SIDE * sides.max())
        deciding_face = min(candidates, key=lambda face: (self.threshold, 0) if face.score is None else (face.score, 1))
        return deciding_face._replace(faces=tuple(faces))

    def _score_faces(self, crops: list[Crop]) -> list[Prediction]:
        outcomes = [self._screen(crop) for crop in crops]
        usable = {index: crops[index] for index, outcome in enumerate(outcomes) if outcome == Prediction()}
        if usable:
            columns = zip(*((crop.pixels, crop.side, crop.high, crop.defects) for crop in usable.values()), strict=True)
            judged = self.model.judge(*(np.array(column, np.float32) for column in columns)).T.tolist()
            for index, (score, outcome) in zip(usable, judged, strict=True):
                outcomes[index] = Prediction(refusal=OUTCOMES[int(outcome)]) if outcome else Prediction(score)
        return [outcome._replace(box=crop.box) for outcome, crop in zip(outcomes, crops, strict=True)]

    def _screen(self, crop: Crop) -> Prediction:
        """What keeps a crop from the model, if anything does."""
        if crop.pixels is None:
            # Whether an image is unlit depends on its bit depth: levels from 0 to 1 would pass for a dark 8-bit image.
            problem = self.model.depth_problem(crop.depth) if crop.refusal == "blank" else None
            return Prediction(refusal="levels" if problem else crop.refusal, error=problem or crop.error)
        if problem := self.model.depth_problem(crop.depth, crop.high):
            return Prediction(refusal="levels", error=problem)
        if problem := self.model.colour_problem(crop.has_colour):
            return Prediction(refusal="levels", error=problem)
        if self.model.needs_grey and crop.has_colour:
            return Prediction(refusal="colour")
        is_frame = self._expects_crops and self.model.is_whole_frame(*crop.shape)
        return Prediction(refusal="whole_frame" if is_frame else "")

    def _decide(self, item: PredictionInput, outcomes: list[Prediction]) -> dict[str, Any]:
        scored = sorted((frame for frame in outcomes if frame.score is not None), key=lambda frame: frame.score or 0)
        is_enough = has_enough_frames(len(scored), len(outcomes))
        suspect = [frame for frame in outcomes if frame.refusal in SUSPECT_REFUSALS]
        rank = compute_deciding_rank(len(scored), len(suspect))
        # Beside enough good frames, those that are too dark for the model are only unlit.
        if errors := [frame for frame in outcomes if frame.error and not (frame.refusal and is_enough)]:
            deciding_frame = errors[0]
        elif is_enough and rank >= 0:
            deciding_frame = scored[rank]
        else:
            causes = suspect if is_enough else outcomes
            refusal = "too_few_frames" if scored and not is_enough else mode(frame.refusal for frame in causes)
            deciding_frame = next(
                (frame for frame in outcomes if frame.refusal == refusal), Prediction(refusal=refusal)
            )
        result = {"path": item.name} | self._describe_outcome(deciding_frame)
        result["faces"] = [self._describe_outcome(face) for face in deciding_frame.faces]
        return result | ({"frames": len(outcomes), "frames_with_face": len(scored)} if item.is_video else {})

    def _describe_outcome(self, outcome: Prediction) -> dict[str, Any]:
        score, probability = outcome.score, self.model.probability
        fields: dict[str, Any] = {"score": score, "probability": None}
        if outcome.error:
            fields |= {"decision": ERROR, "error": outcome.error}
        elif score is None:
            fields |= {"decision": NO_FACE, "refusal": outcome.refusal, "reason": REFUSALS[outcome.refusal]}
        else:
            fields["probability"] = probability and float(probability.of(score))
            fields["decision"] = BONA_FIDE if score >= self.threshold else ATTACK
        return fields | {"box": outcome.box and list(outcome.box)}
