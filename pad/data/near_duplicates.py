"""Finding re-encoded, resized, mirrored and trimmed copies of an image, in time close to linear.

Trimming shifts the phase of the DCT coefficients, so the perceptual hashes of such a pair are far apart. Candidates
are therefore chosen by their low frequencies alone. For each candidate pair, the four trims are estimated, one image's
spectrum is resampled accordingly, and its signs are compared with the other's hash.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from pad.capture.perceptual_hash import HASH_BYTES, SIDE, decode_signs, decode_spectra

_MAX_TRIM = 0.07  # fraction of the width or height, on each side
_TRIM_STEPS = 20  # grid points on each side of zero
_TREE_COUNT, _LEAF_SIZE = 16, 512
_CANDIDATES_PER_IMAGE = 2
# The numbers of frequencies, along each axis, that each stage uses.
_PARTITION_BAND, _RANKING_BAND, _ALIGNMENT_BANDS, _COMPARISON_BAND = 8, 12, (8, 12, 16, 24, 28), 28
_MIN_CORRELATION = 0.3  # of the signs in _RANKING_BAND
# Fractions of unequal signs after alignment. Two smooth silhouettes, such as thermal masks, can have as few as 10%.
_MAX_DISTANCE, _MAX_DISTANCE_TO_REVERSE = 0.09, 0.3
_DAMPING = 1e-4 * np.eye(4, dtype=np.float32)  # keeps the equations of a flat image solvable
_CHUNK_SIZE = 64
_MIRROR = np.resize(np.float32([1, -1]), SIDE)
_WHITENING = np.hypot(*np.indices((SIDE, SIDE), np.float32)) ** 1.5  # evens out the magnitudes of a photograph
# Of 1,024 bits, copies differ in up to 10%, and frames of different people before one background in 17% or more.
_MOST_DIFFERENT = 112
_ODD_BITS = np.uint8(0b01010101)  # mirroring negates the odd horizontal frequencies
_ORDERS, _NEIGHBOURS, _KEY_BITS, _MOST_DIFFERENT_IN_KEY = 16, 8, 64, 12


def look_alikes(looks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(pairs, 2) positions of near copies with different owners, among N hashes or results of `look_of`.

    Sorting by some of the bits brings a copy near its original. Each order tries other bits, and takes only those
    of low frequencies that mirroring leaves alone.
    """
    looks = np.ascontiguousarray(looks[:, :HASH_BYTES])
    coarse = looks.reshape(len(looks), SIDE, -1)[:, : SIDE // 2, : SIDE // 16]
    steady = np.unpackbits(coarse.reshape(len(looks), -1), axis=1)[:, ::2]
    rng, found = np.random.default_rng(0), [np.empty((0, 2), int)]
    for _ in range(_ORDERS):
        bits = steady.take(rng.permutation(steady.shape[1])[:_KEY_BITS], axis=1)
        keys = np.packbits(bits).view(">u8").astype(np.uint64)
        order = np.argsort(keys)
        keys, own = keys[order], owners[order]
        for step in range(1, _NEIGHBOURS + 1):
            is_near = np.bitwise_count(keys[step:] ^ keys[:-step]) <= _MOST_DIFFERENT_IN_KEY
            near = np.flatnonzero(is_near & (own[step:] != own[:-step]))
            pairs = np.sort(np.column_stack([order[near], order[near + step]]))
            found.append(pairs[_distance(looks[pairs[:, 0]], looks[pairs[:, 1]]) <= _MOST_DIFFERENT])
    return np.unique(np.concatenate(found), axis=0)


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    different = first ^ second
    return np.minimum(*(np.bitwise_count(bits.view(np.uint64)).sum(1) for bits in (different, different ^ _ODD_BITS)))


def find_near_copies(looks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """The pairs of `look_alikes` and of `find_trimmed_copies`."""
    return np.unique(np.concatenate([look_alikes(looks, owners), find_trimmed_copies(looks, owners)]), axis=0)


def find_trimmed_copies(looks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """(pairs, 2) indices of trimmed copies with different owners, among (N, LOOK_BYTES) results of `look_of`.

    One image of a pair may have only its hash, followed by zeros.
    """
    pairs = _find_candidates(looks, owners)
    has_magnitudes = looks[:, HASH_BYTES:].any(axis=1)
    pairs = np.where(has_magnitudes[pairs[:, :1]], pairs, pairs[:, ::-1])
    distances = _compute_distances(looks, pairs)
    # Resampling is exact only from the larger image to the smaller one, and either could be the larger.
    is_undecided = (distances > _MAX_DISTANCE) & (distances <= _MAX_DISTANCE_TO_REVERSE)
    distances[is_undecided] = _compute_distances(looks, pairs[is_undecided, ::-1])
    return np.sort(pairs[distances <= _MAX_DISTANCE])


def _find_candidates(looks: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Each image with its most similar ones of other owners, within its leaves of a random projection forest."""
    count, rng = len(looks), np.random.default_rng(0)
    if count < 2:
        return np.empty((0, 2), int)
    signs = decode_signs(looks, _RANKING_BAND)
    points = signs[:, :_PARTITION_BAND, :_PARTITION_BAND:2].reshape(count, -1)
    # Mirroring negates the odd horizontal frequencies.
    even, odd = (signs[:, :, parity::2].reshape(count, -1) / _RANKING_BAND for parity in (0, 1))
    best_rows = np.full((count, _CANDIDATES_PER_IMAGE), -1)
    best_correlations = np.full(best_rows.shape, -1, np.float32)
    for _ in range(_TREE_COUNT if count > _LEAF_SIZE else 1):
        for leaf in _partition_rows(points, np.arange(count), rng):
            correlations = even[leaf] @ even[leaf].T + np.abs(odd[leaf] @ odd[leaf].T)
            correlations[owners[leaf, None] == owners[leaf]] = -1
            known_rows = best_rows[leaf]
            columns = np.searchsorted(leaf, known_rows).clip(max=len(leaf) - 1)
            is_known = leaf[columns] == known_rows
            correlations[np.nonzero(is_known)[0], columns[is_known]] = -1
            for _ in range(_CANDIDATES_PER_IMAGE):
                cells = np.arange(len(leaf)), correlations.argmax(axis=1)
                slots = best_correlations[leaf].argmin(axis=1)
                is_better = correlations[cells] > best_correlations[leaf, slots]
                replaced = leaf[is_better], slots[is_better]
                best_rows[replaced] = leaf[cells[1]][is_better]
                best_correlations[replaced] = correlations[cells][is_better]
                correlations[cells] = -1
    rows, slots = np.nonzero(best_correlations >= _MIN_CORRELATION)
    return np.unique(np.sort(np.column_stack([rows, best_rows[rows, slots]])), axis=0)


def _partition_rows(points: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Halve `rows` along random directions until at most `_LEAF_SIZE` remain together. Each leaf is sorted."""
    if len(rows) <= _LEAF_SIZE:
        yield np.sort(rows)
        return
    order = np.argsort(points[rows] @ rng.standard_normal(points.shape[1], np.float32), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _partition_rows(points, half, rng)


def _compute_distances(looks: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The fraction of unequal signs, once each pair's first image is aligned to its second."""
    distances = np.empty(len(pairs))
    for start in range(0, len(pairs), _CHUNK_SIZE):
        sources, targets = pairs[start : start + _CHUNK_SIZE].T
        signs = decode_signs(looks[targets], _COMPARISON_BAND)
        aligned = _align_spectra(decode_spectra(looks[sources]), signs)[:, :_COMPARISON_BAND, :_COMPARISON_BAND]
        distances[start : start + _CHUNK_SIZE] = (aligned * signs <= 0).mean(axis=(1, 2))
    return distances


def _align_spectra(spectra: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """`spectra`, mirrored and trimmed to agree with `signs`, by Gauss-Newton steps from low to high frequencies."""
    odd = np.s_[:, :_PARTITION_BAND, 1:_PARTITION_BAND:2]
    is_mirrored = (np.sign(spectra[odd]) * signs[odd]).sum(axis=(1, 2), keepdims=True) < 0
    aligned = spectra = np.where(is_mirrored, spectra * _MIRROR, spectra)
    matrices, zero, count = _build_trim_matrices(), _TRIM_STEPS, len(spectra)
    derivatives = (matrices[[zero + 1, zero], [zero, zero + 1]] - matrices[[zero - 1, zero], [zero, zero - 1]]) / 2
    trims = np.zeros((count, 4), np.float32)  # top, bottom, left and right, in grid points
    for band in _ALIGNMENT_BANDS:
        whitening, targets = _WHITENING[:band, :band], signs[:, :band, :band].reshape(count, -1)
        vertical = derivatives[:, :band] @ aligned[:, None, :, :band]
        horizontal = aligned[:, None, :band] @ derivatives[:, :band].mT
        jacobians = (np.concatenate([vertical, horizontal], axis=1) * whitening).reshape(count, 4, -1)
        values = (aligned[:, :band, :band] * whitening).reshape(count, -1)
        # A hinge loss, since only the targets' signs are known. About a quarter of the coefficients have a residual.
        residuals = 4 * targets * (np.abs(values).mean(axis=1, keepdims=True) / 4 - targets * values).clip(min=0)
        steps = np.linalg.solve(jacobians @ jacobians.mT + _DAMPING, jacobians @ residuals[..., None])
        trims = (trims + steps[..., 0]).clip(-zero, zero)
        top, bottom, left, right = np.rint(trims).astype(int).T + zero
        aligned = matrices[top, bottom] @ spectra @ matrices[left, right].mT
    return aligned


@cache
def _build_trim_matrices() -> np.ndarray:
    """(start trims, end trims, SIDE, SIDE): from an axis's DCT to that of its trimmed part. Negative trims reflect."""

    def evaluate_basis(positions: np.ndarray) -> np.ndarray:
        norms = np.sqrt(np.float32([2 * SIDE, *[SIDE] * (SIDE - 1)]))
        return np.cos(positions[..., None].astype(np.float32) * np.arange(SIDE, dtype=np.float32) * np.pi) / norms

    trims = np.linspace(-_MAX_TRIM, _MAX_TRIM, 2 * _TRIM_STEPS + 1)
    starts, ends, positions = trims[:, None, None], trims[:, None], (np.arange(2 * SIDE) + 0.5) / (2 * SIDE)
    return np.asarray(evaluate_basis(positions).T @ evaluate_basis(starts + positions * (1 - starts - ends)))
