"""TIFF files, whose many layouts OpenCV garbles without a word."""

import io
import logging
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from pad.capture.decoding.decoded_image import BYTES_NAME, MAX_PIXELS, DecodedImage, apply_exif_orientation
from pad.capture.decoding.videos import MAX_FRAMES
from pad.errors import PadError

_GREY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.CFA, PHOTOMETRIC.LINEAR_RAW)

logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # our own errors name the file


def decode_tiff(content: bytes, name: str) -> DecodedImage:
    with _opened(content, name) as file:
        if _has_several(file):
            raise PadError(f"{name} is a TIFF of several pages, where one image is needed. Save each page as a file")
        return _picture(_get_first_image(file), name)


def is_stack(source: str | bytes) -> bool:
    """A file that cannot be opened is none, and decoding it then says why."""
    try:
        with _opened(source, "") as file:
            return _has_several(file)
    except PadError:
        return False


class TiffStack:
    """A TIFF whose pages are the frames of a video. They are read one at a time."""

    def __init__(self, source: str | bytes) -> None:
        self._source = source
        self.path = path = source if isinstance(source, str) else BYTES_NAME
        with _opened(source, path) as file:
            first, imagej = _get_first_image(file), file.imagej_metadata or {}
            if len(file.pages) > MAX_FRAMES:
                raise PadError(f"{path} is over the limit of {MAX_FRAMES:,} frames. Cut it into parts")
            if first.imagedepth > 1 or file.series[0].ndim > first.ndim + 1:
                raise PadError(f"{path} is a TIFF of shape {file.series[0].shape}. Save one stack for each channel")
            self._pages = [page.index for page in _images(file)]
            # ImageJ writes a large stack as one page with all the pixels after it.
            self._length = imagej.get("images", 1) if len(file.pages) == 1 else len(self._pages)
            last = file.pages[self._pages[-1]]
            end = _end_of(last) + (self._length - len(self._pages)) * first.nbytes
            if end > file.filehandle.size or _promises_more(file):
                raise EOFError

    def __len__(self) -> int:
        return int(self._length)

    def __iter__(self) -> Iterator[DecodedImage]:
        return self.read(range(len(self)))

    def read(self, wanted: Sequence[int]) -> Iterator[DecodedImage]:
        with _opened(self._source, self.path) as file:
            first = _get_first_image(file)
            for number in wanted:
                if len(self._pages) < len(self):
                    file.filehandle.seek(first.dataoffsets[0] + number * first.nbytes)
                    samples = file.filehandle.read_array(np.dtype(first.dtype).newbyteorder(file.byteorder), first.size)
                    yield _picture(first, self.path, samples)
                elif (page := file.pages.get(self._pages[number]).aspage()).shape == first.shape:
                    yield _picture(page, self.path)
                else:
                    raise PadError(f"{self.path} is a TIFF whose pages differ in size. Save each page as a file")


@contextmanager
def _opened(source: str | bytes, name: str) -> Iterator[tifffile.TiffFile]:
    try:
        with tifffile.TiffFile(source if isinstance(source, str) else io.BytesIO(source)) as file:
            yield file
    except PadError:
        raise
    except Exception as error:  # each codec has its own
        raise PadError(f"{name} is cut short, damaged or not an image") from error


def _images(file: tifffile.TiffFile) -> Iterator[tifffile.TiffPage]:
    """The pages except thumbnails, parsed on demand.

    `file.series` would parse them all: 1.3 s of CPU for 3,000 separately written pages, where `is_stack` takes under
    1 ms. It also includes the pages of other files that OME metadata names.
    """
    file.pages.cache = False
    return (page for page in (own.aspage() for own in file.pages) if not page.is_reduced)


def _get_first_image(file: tifffile.TiffFile) -> tifffile.TiffPage:
    return next(_images(file), file.pages.first)


def _has_several(file: tifffile.TiffFile) -> bool:
    is_described = _get_first_image(file).imagedepth > 1 or (file.imagej_metadata or {}).get("images", 1) > 1
    return len(list(islice(_images(file), 2))) > 1 or is_described or _promises_more(file)


def _promises_more(file: tifffile.TiffFile) -> bool:
    """Whether the last page points to another, which was cut off."""
    file.filehandle.seek(file.pages.next_page_offset or 0)
    return bool(struct.unpack(file.tiff.offsetformat, file.filehandle.read(file.tiff.offsetsize))[0])


def _end_of(page: tifffile.TiffPage | tifffile.TiffFrame) -> int:
    return int(max(np.add(page.dataoffsets, page.databytecounts)))


def _picture(page: tifffile.TiffPage, name: str, samples: np.ndarray | None = None) -> DecodedImage:
    """Upright, and with higher levels for more light. `samples` stand in for the page's own."""
    if page.size > 4 * MAX_PIXELS or page.imagewidth * page.imagelength > MAX_PIXELS:
        raise PadError(f"{name} has shape {page.shape}, over the limit of {MAX_PIXELS // 10**6} megapixels")
    if _end_of(page) > page.parent.filehandle.size:
        raise EOFError
    planes, _, rows, columns, _ = page.shaped
    samples = page.asarray(maxworkers=1) if samples is None else samples
    samples = np.moveaxis(samples.reshape(planes, rows, columns, -1), 0, -1)
    pixels = _brightness(samples.reshape(rows, columns, -1), page, name)
    return DecodedImage(apply_exif_orientation(pixels, page.tags.valueof("Orientation")), name)


def _brightness(samples: np.ndarray, page: tifffile.TiffPage, name: str) -> np.ndarray:
    kind, bits = page.photometric, page.bitspersample
    if kind == PHOTOMETRIC.PALETTE and page.colormap is not None:
        return (page.colormap.T[samples[..., 0]] >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    is_colour = kind == PHOTOMETRIC.RGB or (kind == PHOTOMETRIC.YCBCR and page.compression in (6, 7))  # JPEG gives RGB
    if not is_colour and kind not in _GREY:
        raise PadError(f"{name} is a TIFF in {PHOTOMETRIC(kind).name} colours. Save it as grey or RGB")
    pixels, extra = np.split(samples, [3 if is_colour else 1], axis=2)
    # An opaque alpha channel or a repeated grey one adds nothing. Anything else may be another frame.
    if not ((extra == extra[:1, :1]).all() or (extra == pixels[..., :1]).all()):
        raise PadError(
            f"{name} is a TIFF with {samples.shape[2]} samples in each pixel, which are neither grey nor RGB. Save "
            "each channel or polarizer angle as a file"
        )
    if pixels.dtype.kind in "ub" and bits < 8:
        pixels = pixels.astype(np.uint8) * np.uint8(255 // (2**bits - 1))
    elif pixels.dtype == np.uint16:
        pixels = pixels << (16 - bits)  # packed 10 to 14 bits fill the range, as in other readers
    if kind != PHOTOMETRIC.MINISWHITE:
        return pixels
    if pixels.dtype.kind != "u":
        raise PadError(f"{name} is a MinIsWhite TIFF with no largest level to invert from. Save it as MinIsBlack")
    return ~pixels
