"""Exact and perceptual hashes of an image."""

import cv2
import numpy as np
import xxhash

SIDE = 32
HASH_BYTES = SIDE * SIDE // 8
LOOK_BYTES = HASH_BYTES + SIDE * SIDE
_STEPS_PER_OCTAVE = 16
_MAGNITUDES = np.float32([0, *2 ** (np.arange(-254, 1) / _STEPS_PER_OCTAVE)])  # by code, relative to the largest


def look_of(image: np.ndarray) -> np.ndarray:
    """The lowest DCT frequencies of (H, W) pixels, as bytes: their signs, and then their magnitudes.

    The signs are a perceptual hash of `HASH_BYTES`. With the magnitudes they amount to a thumbnail, so those must not
    leave the cache.
    """
    small = cv2.resize(image.astype(np.float32, copy=False), (2 * SIDE, 2 * SIDE), interpolation=cv2.INTER_AREA)
    ordered, tail = np.sort(small, axis=None), small.size // 100
    # Without its extremes, or a sensor's hot pixel would make all its images alike.
    spectrum = cv2.dct(small.clip(ordered[tail], ordered[-tail]))[:SIDE, :SIDE].ravel()
    magnitudes = np.abs(spectrum)
    magnitudes[0] = 0  # the mean level tells nothing about alignment
    codes = np.searchsorted(_MAGNITUDES * magnitudes.max(), magnitudes).clip(max=255)
    return np.concatenate([np.packbits(spectrum > 0), codes.astype(np.uint8)])


def decode_signs(looks: np.ndarray, band: int = SIDE) -> np.ndarray:
    """(N, band, band) values of 1 and -1, for the lowest frequencies."""
    bits = np.unpackbits(looks[:, :HASH_BYTES].reshape(len(looks), SIDE, -1)[:, :band], axis=2, count=band)
    return 2 * bits.astype(np.float32) - 1


def decode_spectra(looks: np.ndarray) -> np.ndarray:
    """(N, SIDE, SIDE) DCT coefficients, each image's on a scale of its own."""
    return np.asarray(decode_signs(looks) * _MAGNITUDES[looks[:, HASH_BYTES:]].reshape(-1, SIDE, SIDE))


def digest_of(*images: np.ndarray) -> int:
    """Of their pixels, so that no file format changes it."""
    digest = xxhash.xxh3_64()
    for image in images:
        digest.update(np.ascontiguousarray(image).data)
    return digest.intdigest()
