"""The one path from files or arrays to crops of the model's size, for the cache and for prediction."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import batched, chain, islice, pairwise
from math import inf
from threading import Lock
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from pad.capture.cropping import Cropping, compute_overhang, square_window
from pad.capture.decoding.clips import evenly
from pad.capture.decoding.decoded_image import DecodedImage
from pad.capture.decoding.images import picture_of
from pad.capture.perceptual_hash import digest_of, look_of
from pad.capture.readers import Reader
from pad.capture.records import Capture, Crop, refuse_repeated_files
from pad.capture.registration import RegistrationError
from pad.errors import PadError
from pad.utils.hardware import reuse_small_blocks, usable_cores

_CHUNK = 8
_MAX_WORKERS = 16
_UNSEEN_EXTENT = 0.4  # of a box's side, in each direction
_ASPECT_SLACK = 0.05  # between the shapes of aligned streams
FRAMES_PER_VIDEO = 10
_SURVEYS = (4, 16)  # times the frames that are wanted
_LEAST_SURVEYED, _MOST_SURVEYED = 4, 250  # times those factors


def sample_frames(length: int, count: int, crop: Callable[[Sequence[int]], Iterable[Crop]]) -> list[Crop]:
    """`count` usable crops, or as many as are found; if there is none, `count` failures to acquire.

    `crop` cuts out the frames of some numbers. If not all of the first, evenly spaced ones are usable, ever more frames
    are surveyed, at jittered places so that no pulsed light can fall between them all.
    """
    first = evenly(count, length).tolist()
    seen = dict(zip(first, crop(first), strict=True))
    surveyed, rng = first, np.random.default_rng(0)
    for factor in (*_SURVEYS, None):
        usable = [number for number in surveyed if seen[number].pixels is not None]
        if len(usable) >= count or len(surveyed) == length or factor is None:
            break
        size = min(length, max(count, factor * int(np.clip(count, _LEAST_SURVEYED, _MOST_SURVEYED))))
        edges = np.arange(size + 1) * length // size
        surveyed = rng.integers(edges[:-1], edges[1:]).tolist()
        if new := [number for number in surveyed if number not in seen]:
            seen |= zip(new, crop(new), strict=True)
    usable_frames = round(len(usable) / len(surveyed) * length)
    if len(usable) < count:
        usable = sorted(number for number, own in seen.items() if own.pixels is not None)
    chosen = [usable[place] for place in evenly(count, len(usable))] or first
    facts = {"frames": length, "usable_frames": max(usable_frames, len(usable))}
    return [seen[number]._replace(frame=number, **facts) for number in chosen]


class Detector(Protocol):
    """Finds faces in (H, W) grey frames. A box is (x1, y1, x2, y2) in the frame's pixels."""

    size: int  # the longer side of its input

    def find_faces(self, frames: Sequence[np.ndarray], corrects_pixels: bool, retries: bool) -> list[np.ndarray]:
        """For each frame, (N, 5) boxes with their confidence, largest first."""

    def refine_boxes(self, detections: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray | None]:
        """For each frame and (4,) box, the whole face's box, which may extend beyond the frame, or None."""


class _DecodedCapture(NamedTuple):
    """A decoded and upright capture."""

    streams: list[np.ndarray]  # each (C, H, W)
    boxed: tuple[int, ...]  # the shape of the image that a given box is drawn on
    searched: np.ndarray | None  # the grey image for a detector


class Cropper[R: Reader]:
    """Decodes, develops, detects, crops and resizes, on several threads."""

    def __init__(
        self,
        modality: R,
        cropping: Cropping,
        build_detector: Callable[[Cropping], Detector],
        workers: int | None = None,
        describes: bool = False,
        keeps_all_faces: bool = False,
    ) -> None:
        """With `describes`, crops also get what only the checks of a data set need: digests, and `consistency`.

        A frame's crop is its largest face. With `keeps_all_faces`, that has the rest in `other_faces`.
        """
        self.keeps_all_faces = keeps_all_faces
        self.modality, self.cropping, self.build_detector = modality, cropping, build_detector
        self.workers, self.describes = workers or min(len(usable_cores()), _MAX_WORKERS), describes
        self._detector: Detector | None = None
        self._loading = Lock()
        reuse_small_blocks()

    def __call__[T](self, captures: Iterable[Capture], then: Callable[[list[Crop]], Sequence[T]]) -> Iterator[T]:
        """What `then` makes of each few crops, on the thread that cut them, in order and in bounded memory."""

        def work(chunk: Sequence[Capture]) -> Sequence[T]:
            return then(self._crop_all(chunk))

        remaining = iter(captures)
        first = list(islice(remaining, _CHUNK + 1))
        if len(first) <= _CHUNK:  # so few are quickest here, with the libraries' own threads
            yield from work(first)
            return
        if self.cropping.detector != "none" and any(capture.box is None for capture in first):
            _ = self.detector  # now, so that its library's threads are limited too
        yield from chain.from_iterable(self._map(work, batched(chain(first, remaining), _CHUNK)))

    def videos(self, captures: Iterable[Capture], frames_per_video: int) -> Iterator[list[Crop]]:
        """For each video, the crops of its chosen frames, or else one crop with an error."""
        return self._map(lambda capture: self._sample(capture, frames_per_video), captures)

    def _map[T, U](self, function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """In order. Only two windows of items are submitted at a time, which bounds memory and the wait for Ctrl-C."""
        with _one_thread_each(), ThreadPoolExecutor(self.workers) as pool:
            windows = (pool.map(function, window) for window in batched(items, self.workers))
            for results, _ in pairwise(chain(windows, [iter(())])):
                yield from results

    def turn_of(self, capture: Capture) -> int:
        return self.cropping.rotate if capture.rotate is None else capture.rotate

    def _sample(self, capture: Capture, count: int) -> list[Crop]:
        def crop(wanted: Sequence[int]) -> Iterator[Crop]:
            for chunk in batched(capture.frames(clip, wanted), _CHUNK):
                for own in self._crop_all(chunk):
                    if own.error:
                        raise PadError(f"{capture.sources[0]!s}: {own.error}")
                    yield own

        try:
            clip = capture.open()
            return sample_frames(len(clip), count, crop)
        except _DetectorUnavailableError:
            raise
        except PadError as error:
            return [Crop(error=str(error))]

    def _crop_all(self, captures: Sequence[Capture]) -> list[Crop]:
        crops = [Crop(error=capture.error) for capture in captures]
        undetected = {}
        for index, capture in enumerate(captures):
            if capture.error:
                continue
            try:
                pictures, lead = self._decode(capture)
                crops[index] = self._described(pictures, lead)
                shot = self._shot(capture, pictures, lead)
                if shot.searched is not None:
                    undetected[index] = shot
                else:
                    crops[index] = self._cut(crops[index], shot, capture.box, shot.boxed, capture.box)
            except RegistrationError:
                crops[index] = crops[index]._replace(refusal="not_aligned")
            except PadError as error:
                crops[index] = Crop(error=str(error))
        if undetected:
            for index, faces in self._detect_faces(undetected, crops).items():
                crops[index] = faces[0]._replace(other_faces=tuple(faces[1:]))
        return crops

    def _detect_faces(self, shots: dict[int, _DecodedCapture], sources: Sequence[Crop]) -> dict[int, list[Crop]]:
        """For each shot, the crops of its faces, largest first, or one refusal."""
        images = {index: shot.searched for index, shot in shots.items() if shot.searched is not None}
        options = self.cropping.correct_defective_pixels, self.cropping.retry_detection
        frame_boxes = self.detector.find_faces(list(images.values()), *options)
        detections = [
            (index, box)
            for index, boxes in zip(images, frame_boxes, strict=True)
            for box in boxes[: None if self.keeps_all_faces else 1]
        ]
        refined_boxes = self.detector.refine_boxes([(images[index], box[:4]) for index, box in detections])
        faces: dict[int, list[Crop]] = {index: [] for index in shots}
        for (index, detection), refined_box in zip(detections, refined_boxes, strict=True):
            box, shape = detection[:4], images[index].shape
            # The first box of a cut-off face ends short of the edge, so without a second it is assumed to be larger.
            extent = box + _UNSEEN_EXTENT * np.outer([-1, 1], box[2:] - box[:2]).ravel()
            if refined_box is not None:
                extent = refined_box
                box = refined_box if self.cropping.framing else box  # the framing was measured against such boxes
            source = sources[index]._replace(confidence=detection[4])
            faces[index].append(self._cut(source, shots[index], box, shape, extent))
        return {index: crops or [sources[index]._replace(refusal="not_found")] for index, crops in faces.items()}

    def _decode(self, capture: Capture) -> tuple[list[DecodedImage], DecodedImage | None]:
        if len(capture.sources) != len(self.modality.columns):
            raise PadError(f"a capture is {len(self.modality.columns)} files. List them in a manifest")
        pictures = [picture_of(source) for source in capture.sources]
        refuse_repeated_files(capture.sources)
        if capture.lead is None:
            return pictures, None
        decoded = {own: picture for own, picture in zip(capture.sources, pictures, strict=True) if isinstance(own, str)}
        return pictures, picture_of(decoded.get(capture.lead, capture.lead))  # type: ignore[arg-type]

    def _described(self, pictures: list[DecodedImage], lead: DecodedImage | None) -> Crop:
        crop = Crop(depth=self.modality.depth_of(pictures), has_colour=self.modality.has_colour(pictures))
        if not self.describes:
            return crop
        greys = [picture.grey for picture in ([lead] if lead else pictures)]
        return crop._replace(image=digest_of(*greys), look=look_of(greys[0]))

    def _shot(self, capture: Capture, pictures: list[DecodedImage], lead: DecodedImage | None) -> _DecodedCapture:
        turns = self.turn_of(capture) // 90

        def upright(images: np.ndarray) -> np.ndarray:
            return np.rot90(images, -turns, axes=(-2, -1)) if turns else images

        developed = self.modality.streams_of(pictures, self.cropping)
        streams, searched = [upright(stream) for stream in developed], None
        boxed = upright(lead.grey).shape if lead else streams[0].shape[1:]
        if capture.box is None and self.cropping.detector != "none":
            searched = np.ascontiguousarray(upright(self.modality.to_search(pictures, developed, lead)))
        return _DecodedCapture(streams, boxed, searched)

    def _cut(
        self,
        source: Crop,
        shot: _DecodedCapture,
        box: np.ndarray | None,
        drawn_on: tuple[int, ...],
        extent: np.ndarray | None,
    ) -> Crop:
        """`box` places the crop, and `extent` is the whole face, both in an image of the shape `drawn_on`."""
        modality, cropping, faces = self.modality, self.cropping, []
        if box is not None and (problem := _misalignment(box, drawn_on, shot.streams)):
            return Crop(error=problem)
        for stream in shot.streams:
            shape = stream.shape[1:]
            scaled = None if box is None else box * np.divide(shape, drawn_on)[[1, 0, 1, 0]]
            window = () if scaled is None else square_window(scaled, shape, *cropping.effective_framing)
            faces.append(stream[:, *window].astype(np.float32, order="C"))
        crop, low, high, is_blank = modality.resized(faces, source.depth, cropping)
        size = drawn_on[::-1]
        corners = [0, 0, *size] if box is None else np.clip(box, 0, np.tile(size, 2))
        source = source._replace(box=tuple(round(float(value), 1) for value in corners))
        if is_blank:
            return source._replace(refusal="blank")
        pixels = crop.astype(modality.crop_dtype(source.depth))
        return source._replace(
            pixels=pixels,
            content=digest_of(pixels) if self.describes and modality.sees_more_than_grey else 0,
            shape=shot.streams[0].shape[1:] if box is None else (0, 0),
            side=min(faces[0].shape[1:]),
            low=low,
            high=high,
            defects=modality.measure_defects(faces, 0.0 if extent is None else compute_overhang(extent, drawn_on)),
            consistency=modality.measure_consistency(crop) if self.describes else inf,
        )

    @property
    def detector(self) -> Detector:
        with self._loading:
            if self._detector is None:
                try:
                    self._detector = self.build_detector(self.cropping)
                except PadError as error:
                    raise _DetectorUnavailableError(str(error)) from error
        return self._detector


class _DetectorUnavailableError(PadError):
    """It is no fault of the capture at hand."""


def _misalignment(box: np.ndarray, drawn_on: tuple[int, ...], streams: Sequence[np.ndarray]) -> str | None:
    """Aligned frames have one shape. Crops that were each cut around the face need not, and the face fills them."""
    shapes = [drawn_on, *(stream.shape[1:] for stream in streams)]
    aspects = [width / height for height, width in shapes]
    is_crop = ((box[2:] - box[:2]) / drawn_on[::-1]).min() >= 0.5
    if is_crop or max(aspects) <= (1 + _ASPECT_SLACK) * min(aspects):
        return None
    sizes = ", ".join(dict.fromkeys(f"{width} x {height}" for height, width in shapes))
    return f"the streams differ in shape ({sizes}), so one box cannot serve them. Align them, or crop each one"


@contextmanager
def _one_thread_each() -> Iterator[None]:
    """Our threads fill the cores, so the libraries' own would only get in their way."""
    before = {cv2.setNumThreads: cv2.getNumThreads()}
    if loaded := sys.modules.get("torch"):
        before[loaded.set_num_threads] = loaded.get_num_threads()
    for set_threads in before:
        set_threads(1)
    try:
        yield
    finally:
        for set_threads, count in before.items():
            set_threads(count)
