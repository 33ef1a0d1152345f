"""Decoding a video's frames, upright and at their own depth, and no more of them than are wanted."""

import io
import re
import shlex
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pad.capture.decoding.decoded_image import BYTES_NAME, MAX_PIXELS, DecodedImage, apply_display_matrix
from pad.errors import PadError, listing

MAX_FRAMES = 1_000_000  # nine hours at 30 a second
_KEEP_TIMES = ("mov", "matroska")  # other containers only guess when a reordered frame is shown
_NO_LENGTH = ("asf", "mpeg")  # FFmpeg works theirs out from what is there
_SLACK = 0.25  # seconds by which a container may overstate its length
# The profiles whose sequence parameter set (SPS) has a `chroma_format_idc`. All others are 4:2:0.
_HIGH_PROFILES = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)
# The first SPS follows either the 8-byte header of an avcC record or an Annex B start code.
_SPS = re.compile(rb"(?:\A\x01.{7}|\0\0\x01)[\x07\x27\x47\x67](?P<profile>.)..(?P<fields>..)", re.DOTALL)


def is_monochrome(extradata: bytes) -> bool:
    """Whether `chroma_format_idc` is 0 in the SPS of a stream's `extradata`."""
    sps = _SPS.search(extradata)
    if sps is None or sps["profile"][0] not in _HIGH_PROFILES:
        return False
    # Two Exp-Golomb codes: `seq_parameter_set_id`, then `chroma_format_idc`, whose code for 0 is a single 1.
    bits = f"{int.from_bytes(sps['fields']):016b}"
    id_length = 2 * bits.find("1") + 1
    return bits[id_length : id_length + 1] == "1"


class Video:
    """A video file. Opening it reads every packet without decoding any, which finds a file that is cut short."""

    def __init__(self, source: str | Path | bytes) -> None:
        """`source` is the file's path or its content."""
        self._source = source if isinstance(source, bytes) else Path(source)
        self.path = BYTES_NAME if isinstance(source, bytes) else str(self._source)
        if isinstance(self._source, Path) and not self._source.is_file():
            raise PadError(f"{self.path}: No such file")
        with self._opened() as (container, stream):
            decoder = stream.codec_context
            self._is_monochrome = decoder.name == "h264" and is_monochrome(decoder.extradata or b"")
            times, self._is_key, is_shown = self._scan(container, stream)
            is_reordered = decoder.has_b_frames or (np.diff(times) < 0).any()
            has_times = container.format.name.startswith(_KEEP_TIMES) and len(np.unique(times)) == len(times)
            # A palette comes with some packet, and only decoding shows a cut in a file that states no length.
            states_length = container.duration and container.format.name not in _NO_LENGTH
            needs_all = not states_length or (decoder.format and decoder.format.has_palette)
        # For each packet, the number of its frame, or -1 for one that is only decoded for the sake of others.
        self._numbers = np.full(len(times), -1)
        self._numbers[np.flatnonzero(is_shown)[np.argsort(times[is_shown], kind="stable")]] = range(is_shown.sum())
        starts_well = self._is_key[0] and self._numbers[0] <= 0
        self._can_skip = starts_well and (has_times or not is_reordered) and not needs_all
        self._length = int(self._numbers.max()) + 1 if self._can_skip else None

    def __len__(self) -> int:
        if self._length is None:
            self._length = sum(1 for _ in self._all_frames())
        return self._length

    def __iter__(self) -> Iterator[DecodedImage]:
        return map(self._picture, self._all_frames())

    def read(self, wanted: Sequence[int]) -> Iterator[DecodedImage]:
        """The frames of these numbers, which must rise."""
        done = 0
        for frame in self._only_frames(wanted) if self._can_skip else ():
            if frame.pts != wanted[done] or frame.is_corrupt:
                break  # some encoders' key frames are no place to start from
            yield self._picture(frame)
            done += 1
        if done == len(wanted):
            return
        for number, frame in enumerate(self._all_frames()):
            if number == wanted[done]:
                yield self._picture(frame)
                if (done := done + 1) == len(wanted):
                    return
        if number < 0.9 * len(self):
            raise self._damaged()
        yield from [self._picture(frame)] * (len(wanted) - done)  # a few packets held no frame of their own

    def _only_frames(self, wanted: Sequence[int]) -> Iterator[Any]:
        """Decodes from the key frame before each, and leaves out frames that no other refers to."""
        is_wanted, is_needed = np.isin(self._numbers, wanted), np.zeros(len(self._numbers), bool)
        keys = np.flatnonzero(self._is_key)
        for place in np.flatnonzero(is_wanted).tolist():
            starts = keys[(keys <= place) & (self._numbers[keys] <= self._numbers[place])]
            is_needed[starts[-1] : place + 1] = True
        numbers, last = set(wanted), int(np.flatnonzero(is_wanted)[-1])
        with self._opened() as (container, stream):
            decoder = stream.codec_context
            decoder.thread_count = 1  # the cores are busy with other videos
            for place, packet in zip(range(last + 1), filter(_has_data, container.demux(stream)), strict=False):
                if not is_needed[place]:
                    continue
                decoder.skip_frame = "DEFAULT" if is_wanted[place] else "NONREF"
                packet.pts = int(self._numbers[place])
                frames = decoder.decode(packet)
                if place == last or not is_needed[place + 1]:
                    frames += decoder.decode(None)
                    decoder.flush_buffers()
                yield from (frame for frame in frames if frame.pts in numbers)

    def _all_frames(self) -> Iterator[Any]:
        frame = None
        with self._opened() as (container, stream):
            stream.codec_context.thread_type = "SLICE"
            for frame in container.decode(stream):
                if frame.is_corrupt:
                    raise self._damaged()
                yield frame
        if frame is None:
            raise self._damaged()

    def _scan(self, container: Any, stream: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each of the stream's packets: its time, whether it is a key frame, and whether it is shown."""
        times, is_key, is_shown, end = array("q"), bytearray(), bytearray(), 0.0
        for packet in filter(_has_data, container.demux()):
            time = next((own for own in (packet.pts, packet.dts) if own is not None), len(times))
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            if packet.stream.index != stream.index:
                continue
            if packet.is_corrupt:
                raise self._damaged()
            if len(times) == MAX_FRAMES:
                raise PadError(f"{self.path} is over the limit of {MAX_FRAMES:,} frames. Cut it into parts")
            times.append(time)
            is_key.append(packet.is_keyframe)
            is_shown.append(not packet.is_discard)
        if not any(is_shown) or _ends_early(container, stream, len(times), end):
            raise self._damaged()
        return np.array(times), np.frombuffer(is_key, bool), np.frombuffer(is_shown, bool)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        import av  # 0.08 s of CPU to import, and most inputs are images

        file = io.BytesIO(self._source) if isinstance(self._source, bytes) else str(self._source.absolute())
        try:
            with av.open(file, "r", options={"protocol_whitelist": "file"}) as container:
                cover_art = av.stream.Disposition.attached_pic
                tracks = [stream for stream in container.streams.video if not stream.disposition & cover_art]
                if len(tracks) > 1:
                    raise self._build_track_error(tracks)
                if not tracks or (stream := tracks[0]).codec_context is None:
                    raise self._damaged()
                if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
                    raise PadError(f"{self.path} is over the limit of {MAX_PIXELS // 10**6} megapixels in a frame")
                stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
                yield container, stream
        except av.FFmpegError as error:
            raise self._damaged() from error

    def _damaged(self) -> PadError:
        return PadError(f"{self.path} is cut short, damaged or not a video")

    def _build_track_error(self, tracks: Sequence[Any]) -> PadError:
        file = shlex.quote(self.path) if isinstance(self._source, Path) else "FILE"
        return PadError(
            f"{self.path} has {len(tracks)} video tracks: {listing([_describe_track(track) for track in tracks])}. "
            f"Copy each track that you need to a separate file, as in: ffmpeg -i {file} -map 0:{tracks[-1].index} "
            f"-c copy track{tracks[-1].index}{Path(self.path).suffix or '.mkv'}"
        )

    def _picture(self, frame: Any) -> DecodedImage:
        pixels = _read_luma_plane(frame) if self._is_monochrome else _pixels(frame)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            pixels = apply_display_matrix(pixels, np.frombuffer(matrix, np.int32).reshape(3, 3))
        return DecodedImage(pixels, self.path)


def _describe_track(stream: Any) -> str:
    details = [repr(title)] if (title := stream.metadata.get("title")) else []
    if decoder := stream.codec_context:
        details.append(f"{decoder.name} {decoder.width} x {decoder.height} {decoder.pix_fmt}")
    return f"{stream.index} ({', '.join(details) or 'unknown codec'})"


def _read_luma_plane(frame: Any) -> np.ndarray:
    """The stored levels. A conversion from YUV would assume the limited range, and clip levels outside 16 to 235."""
    plane, dtype = frame.planes[0], np.uint8 if frame.format.components[0].bits <= 8 else np.uint16
    return np.ndarray((plane.height, plane.width), dtype, plane, strides=(plane.line_size, dtype().itemsize)).copy()


def _has_data(packet: Any) -> bool:
    return bool(packet.size)


def _ends_early(container: Any, stream: Any, packets: int, end: float) -> bool:
    """Whether the header promises more than there is. `end` is the time at which the last packet ends."""
    if stream.frames and packets >= stream.frames:
        return False
    if container.format.name == "avi":  # it counts dropped frames too, and shortens its duration to fit the file
        return bool(end < (stream.frames - 2) * stream.time_base)
    promised = (container.duration or 0) / 1e6
    return end < promised - max(_SLACK, 2 / float(stream.guessed_rate or 1))


def _pixels(frame: Any) -> np.ndarray:
    """Grey video keeps its counts. Colour is decoded to the full range of 8 or 16 bits."""
    bits = max(component.bits for component in frame.format.components)
    if not frame.format.name.startswith("gray"):
        return np.asarray(frame.to_ndarray(format="rgb24" if bits <= 8 else "rgb48le"))
    if bits <= 8:
        return np.asarray(frame.to_ndarray(format="gray"))
    return np.asarray(frame.to_ndarray(format="gray16le") >> max(0, 16 - bits))
