"""Bringing a capture's four polarizer angles onto one pixel grid, by alignment or by demosaicing.

Polarized regions change brightness between frames, which pulls a plain least-squares fit such as ECC.
So the refinement uses a band-pass filter, which removes the change inside such a region, and Tukey's weights,
which discard its outline.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from pad.errors import PadError
from pad.labels import ANGLES

_SIFT_SIDE = 128  # SIFT only has to get within reach of the refinement, and its cost is its pixels
_LARGEST_DIRECT = 400  # larger frames are aligned at half size first
_MIN_SIDE = 32
_MIN_MATCHES = 4
_KERNEL_REACH = 2  # pixels at a frame's edge whose interpolation leans on what lies outside

Keypoints = tuple[np.ndarray, np.ndarray | None]
_POINTS = 4096
_BORDER = 5
_MAX_STEPS = 30
_CONVERGED = 0.002  # pixels
_TUKEY = 4.685 * 1.4826  # times the median absolute residual
_MIN_CORRELATION = 0.6


def band_pass(frame: np.ndarray) -> np.ndarray:
    smooth = cv2.GaussianBlur(frame, (7, 7), 1.0)
    return smooth - cv2.blur(smooth, (7, 7))


class Refiner:
    """Inverse-compositional Gauss-Newton on the reference's steepest pixels, prepared once per capture."""

    def __init__(self, reference: np.ndarray) -> None:
        self.detail = band_pass(reference)
        height, width = reference.shape
        dx, dy = (cv2.Sobel(self.detail, cv2.CV_32F, *order, ksize=1, scale=0.5) for order in ((1, 0), (0, 1)))
        step = max(2, round((height * width / (5 * _POINTS)) ** 0.5))
        inner = (slice(_BORDER, -_BORDER, step),) * 2
        steepness = cv2.magnitude(dx[inner], dy[inner])
        count = min(_POINTS, steepness.size // 2)
        steepest = np.sort(np.argpartition(steepness.ravel(), -count)[-count:])
        y, x = (_BORDER + step * index for index in np.unravel_index(steepest, steepness.shape))
        self.centre, self.reach = np.array([width - 1, height - 1]) / 2, max(height, width) / 2
        turn = (dy[y, x] * (x - self.centre[0]) - dx[y, x] * (y - self.centre[1])) / self.reach
        self.points = np.array([x, y, np.ones_like(x)], np.float32)
        self.values = self.detail[y, x]
        # The last row is the gain, which differs between frames.
        self.jacobian = np.array([dx[y, x], dy[y, x], turn, self.values], np.float32)

    def refine(self, detail: np.ndarray, start: np.ndarray) -> np.ndarray | None:
        """The (2, 3) motion from the reference to a band-passed frame, or None if they do not match."""
        motion, gain = np.vstack([start, [0, 0, 1]]), 1.0
        limits = np.array(detail.shape[::-1])[:, None] - _BORDER
        for _ in range(_MAX_STEPS):
            places = motion[:2].astype(np.float32) @ self.points
            inside = ((places >= _BORDER - 1) & (places <= limits)).all(0)
            if inside.sum() < max(32, len(inside) // 3):
                return None
            moved = cv2.remap(detail, places[:1], places[1:], cv2.INTER_LINEAR)[0] / gain
            residual = moved - self.values
            sizes = np.abs(residual[inside][::4])
            cutoff = _TUKEY * np.partition(sizes, len(sizes) // 2)[len(sizes) // 2] + 1e-12
            weights = np.square(1 - np.square(np.minimum(np.abs(residual), cutoff) / cutoff)) * inside
            weighted = self.jacobian * weights
            solved, update = cv2.solve(
                (weighted @ self.jacobian.T).astype(float), (weighted @ residual).astype(float)[:, None]
            )
            if not solved:
                return None
            shift_x, shift_y, turn, gain_change = update[:, 0]
            undo = cv2.getRotationMatrix2D(self.centre, np.degrees(turn / self.reach), 1)
            undo[:, 2] -= shift_x, shift_y
            motion = motion @ np.vstack([undo, [0, 0, 1]])
            gain *= float(np.clip(1 + gain_change, 0.7, 1.4)) if np.abs(update[:3]).max() < 0.3 else 1.0
            if np.abs(update[:3]).max() < _CONVERGED:
                break
        energy = np.sqrt(float(weights @ moved**2) * float(weights @ self.values**2))
        is_match = np.abs(update[:3]).max() < 0.05 and weights @ (moved * self.values) > _MIN_CORRELATION * energy
        return motion[:2] if is_match else None


class RegistrationError(PadError):
    """The frames cannot be aligned: a failure to acquire."""


def align(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`register` for an array."""
    if frames.ndim != 3 or len(frames) != 4 or min(frames.shape[1:]) < _MIN_SIDE:
        raise PadError(f"registration needs (4, H, W) frames of {_MIN_SIDE} px or more, not {frames.shape}")
    counts = np.ascontiguousarray(frames, np.float32)
    motions = _motions(counts)
    return _warp(counts, motions), motions


def _motions(frames: np.ndarray) -> np.ndarray:
    refiner = Refiner(frames[0])
    if max(frames.shape[1:]) > _LARGEST_DIRECT and min(frames.shape[1:]) >= 2 * _MIN_SIDE:
        motions = _motions(np.stack([cv2.pyrDown(frame) for frame in frames])) * [1, 1, 2]
        for frame, motion in zip(frames[1:], motions[1:], strict=True):
            # Frames with no detail this fine keep what the smaller ones gave.
            if (refined := refiner.refine(band_pass(frame), motion)) is not None:
                motion[:] = refined
        return motions
    reference = _keypoints(frames[0])
    found = [np.eye(2, 3)]
    for angle, frame in zip(ANGLES[1:], frames[1:], strict=True):
        detail = band_pass(frame)
        start = _matched_motion(reference, _keypoints(frame))
        motion = None if start is None else refiner.refine(detail, start)
        if motion is None:
            motion = refiner.refine(detail, _correlated_shift(refiner.detail, detail))
        if motion is None:
            raise RegistrationError(f"The {angle} degree frame cannot be aligned with the 0 degree frame.")
        found.append(motion)
    return np.stack(found)


def _keypoints(frame: np.ndarray) -> Keypoints:
    scale = min(1.0, _SIFT_SIDE / max(frame.shape))
    small = cv2.resize(frame, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    levels = cv2.normalize(small, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    sift = cv2.SIFT.create(nfeatures=40, contrastThreshold=0.01)  # thermal faces have little contrast
    keypoints, descriptors = sift.detectAndCompute(levels, None)
    return (np.array([point.pt for point in keypoints]) + 0.5) / scale - 0.5, descriptors


def _matched_motion(reference: Keypoints, moved: Keypoints) -> np.ndarray | None:
    if min(len(reference[0]), len(moved[0])) < _MIN_MATCHES:
        return None
    matches = cv2.BFMatcher(crossCheck=True).match(reference[1], moved[1])
    if len(matches) < _MIN_MATCHES:
        return None
    before = reference[0][[match.queryIdx for match in matches]]
    after = moved[0][[match.trainIdx for match in matches]]
    similarity, inliers = cv2.estimateAffinePartial2D(before, after, ransacReprojThreshold=2)
    if similarity is None or inliers.sum() < _MIN_MATCHES:
        return None
    return _rigid(similarity, before[inliers[:, 0] > 0].mean(0))


def _rigid(similarity: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """A (2, 3) similarity without its zoom, moving `centre` to the same place."""
    turn = similarity[:, :2] / max(np.hypot(*similarity[:, 0]), 1e-9)
    return np.column_stack([turn, similarity @ [*centre, 1] - turn @ centre])


def _correlated_shift(reference: np.ndarray, moved: np.ndarray) -> np.ndarray:
    margin = min(reference.shape) // 6
    agreement = cv2.matchTemplate(moved, reference[margin:-margin, margin:-margin], cv2.TM_CCORR)
    return np.column_stack([np.eye(2), np.subtract(cv2.minMaxLoc(agreement)[3], margin)])


def _warp(frames: np.ndarray, motions: np.ndarray) -> np.ndarray:
    """Move the frames onto frame 0. Where one has no data, the nearest known polarization continues."""
    height, width = frames.shape[1:]
    aligned = frames.copy()
    flags = cv2.INTER_LANCZOS4 | cv2.WARP_INVERSE_MAP  # a softer kernel would blur three frames and not the first
    for frame, motion, out in zip(frames[1:], motions[1:], aligned[1:], strict=True):
        cv2.warpAffine(frame, motion, (width, height), out, flags, cv2.BORDER_REPLICATE)

    corners = np.array([[0, width - 1, 0, width - 1], [0, 0, height - 1, height - 1], [1, 1, 1, 1]])
    x, y = (np.stack([cv2.invertAffineTransform(motion) for motion in motions]) @ corners).swapaxes(0, 1)
    left, top = (int(np.ceil(edge.max())) + _KERNEL_REACH for edge in (x[:, ::2], y[:, :2]))
    right, bottom = (int(edge.min()) + 1 - _KERNEL_REACH for edge in (x[:, 1::2], y[:, 2:]))
    if right - left < width / 3 or bottom - top < height / 3:
        raise RegistrationError("The frames hardly overlap.")
    known = aligned[:, top:bottom, left:right]
    ratios = np.divide(known[1:], known[0], out=np.ones_like(known[1:]), where=known[0] > 0)
    padding = ((0, 0), (top, height - bottom), (left, width - right))
    filled = np.concatenate([frames[:1], np.pad(ratios, padding, mode="edge") * frames[0]])
    filled[:, top:bottom, left:right] = known
    return filled


def demosaic(mosaic: np.ndarray, layout: Sequence[int] = (90, 45, 135, 0)) -> np.ndarray:
    """(H, W) -> (4, H, W) float32. `layout` gives the pattern's angles row by row.

    Each angle is interpolated to every pixel: taken as they lie, the four would be a pixel apart, and
    every edge would look polarized.
    """
    height, width = mosaic.shape
    if height % 2 or width % 2:
        raise PadError(f"a 2 x 2 mosaic has even sides, but this is {width} x {height}. Use the uncropped file")
    frames = []
    for angle in ANGLES:
        row, column = divmod(list(layout).index(angle), 2)
        to_samples = np.array([[0.5, 0, -column / 2], [0, 0.5, -row / 2]])
        samples = mosaic[row::2, column::2].astype(np.float32)
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        frames.append(
            cv2.warpAffine(samples, to_samples, (width, height), flags=flags, borderMode=cv2.BORDER_REPLICATE)
        )
    return np.stack(frames)
