import json
import tracemalloc

import av
import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import pad
from pad.capture.cropper import sample_frames
from pad.capture.decoding import videos
from pad.capture.decoding.clips import Clip
from pad.capture.records import Crop
from pad.datamodules import NIRDataModule
from pad.errors import PadError
from tests.support import random_image, saved, scene, train_tiny, write_image, write_video

FRAMES = [np.roll(scene(0, 64), step, axis=1) for step in range(60)]
ENCODINGS = {
    "h264.mp4": ("yuv420p", "libx264", {"g": "12"}),
    "open-groups.mp4": ("yuv420p", "libx264", {"x264-params": "keyint=12:open-gop=1:b-adapt=0"}),
    "refresh.mp4": ("yuv420p", "libx264", {"x264-params": "keyint=12:intra-refresh=1"}),
    "h264.mkv": ("yuv420p", "libx264", {"g": "12"}),
    "h264.avi": ("yuv420p", "libx264", {"g": "12"}),
    "hevc.mov": ("yuv420p", "libx265", {"x265-params": "keyint=12:log-level=none"}),
    "mpeg4.avi": ("yuv420p", "mpeg4", {"g": "12"}),
    "mpeg2.mpg": ("yuv420p", "mpeg2video", {"g": "12", "bf": "2"}),
    "mjpeg.avi": ("yuvj420p", "mjpeg", {}),
    "vp8.webm": ("yuv420p", "libvpx", {"g": "12"}),
    "ffv1.mkv": ("gray", "ffv1", {}),
}


def encoded(folder, name, frames=FRAMES):
    layout, codec, options = ENCODINGS[name]
    return str(write_video(folder / name, frames, layout, codec, **options))


def greys(clip, wanted=None):
    return [picture.grey for picture, *_ in clip.read(wanted)]


@pytest.mark.parametrize("name", ENCODINGS)
def test_skipping_ahead_gives_the_frames_of_plain_decoding(name, tmp_path):
    clip = Clip([file := encoded(tmp_path, name)])
    every, capture = greys(clip), cv2.VideoCapture(file)
    by_opencv = [cv2.cvtColor(capture.read()[1], cv2.COLOR_BGR2GRAY) for _ in FRAMES]
    assert len(clip) == len(FRAMES)
    np.testing.assert_allclose(np.int16(every), by_opencv, atol=3)
    for count in (1, 2, 5, 20, 60):
        wanted = np.sort(np.random.default_rng(count).choice(60, count, replace=False)).tolist()
        np.testing.assert_array_equal(greys(clip, wanted), [every[number] for number in wanted])


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "mjpeg.avi", "mpeg4.avi", "vp8.webm", "ffv1.mkv"])
def test_a_video_that_is_cut_off_is_known_before_any_decoding(name, share, tmp_path):
    encoded(tmp_path, name, [random_image(seed, (64, 64)) for seed in range(60)])
    file = tmp_path / name
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(PadError, match=f"{name} is cut short"):
        Clip([str(file)])


@pytest.mark.parametrize("turn", [90, 180, 270])
def test_a_video_is_upright_as_opencv_shows_it(turn, tmp_path):
    file = str(write_video(tmp_path / "a.mp4", [FRAMES[0][:32]] * 3, "yuv420p", "libx264", turn))
    expected = cv2.cvtColor(cv2.VideoCapture(file).read()[1], cv2.COLOR_BGR2GRAY)
    assert expected.shape == ((32, 64) if turn == 180 else (64, 32))
    np.testing.assert_allclose(np.int16(greys(Clip([file]), [0])[0]), expected, atol=3)


def test_a_palette_is_not_skipped(tmp_path):
    palette = np.uint8([[255, *[255 - level] * 3] for level in range(256)])  # alpha first
    with av.open(file := str(tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("rawvideo", 10, width=64, height=64, pix_fmt="pal8")
        for frame in FRAMES[:5]:
            container.mux(stream.encode(av.VideoFrame.from_ndarray((frame, palette), "pal8")))
    np.testing.assert_array_equal(greys(Clip([file]), [3]), [255 - FRAMES[3]])


def test_a_video_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "MAX_FRAMES", 59)
    with pytest.raises(PadError, match="over the limit of 59 frames"):
        Clip([encoded(tmp_path, "mjpeg.avi")])


STACKS = [{"photometric": "minisblack"}, {"compression": "zlib"}, {"imagej": True, "truncate": True, "byteorder": ">"}]


@pytest.mark.parametrize("options", STACKS)
def test_a_tiff_stack_keeps_every_count_and_is_refused_when_cut_off(options, tmp_path):
    frames, file = random_image(0, (9, 20, 24), np.uint16, high=2**16), tmp_path / "a.tif"
    tifffile.imwrite(file, frames, **options)
    np.testing.assert_array_equal(greys(Clip([str(file)]), [0, 4, 8]), frames[::4], strict=True)
    file.write_bytes(file.read_bytes()[: file.stat().st_size * 2 // 3])
    with pytest.raises(PadError, match=r"a\.tif is cut short"):
        data_of(tmp_path, ["a.tif"]).crops  # noqa: B018


def sampled(is_usable, count):
    looked_at = []

    def crop(numbers):
        assert list(numbers) == sorted(numbers)
        looked_at.extend(numbers)
        return [Crop(np.zeros(1) if is_usable[number] else None) for number in numbers]

    crops = sample_frames(len(is_usable), count, crop)
    assert len(looked_at) == len(set(looked_at)) <= 21 * max(count, 4)
    return crops


@given(st.integers(1, 3000), st.integers(1, 12), st.integers(1, 3), st.integers(0, 2), st.floats(0, 0.5))
def test_frames_are_spread_over_the_usable_ones(length, count, pulse, phase, start):
    usable = np.arange(int(start * length), length)[phase % pulse :: pulse]
    crops = sampled(np.isin(range(length), usable), count)
    numbers = [crop.frame for crop in crops if crop.pixels is not None]
    assert len(numbers) == min(count, len(usable))
    assert len(crops) == (len(numbers) or min(count, length))
    assert set(numbers) <= set(usable)
    if len(numbers) > 5:
        assert np.diff(np.searchsorted(usable, numbers), prepend=0, append=len(usable)).max() <= len(usable) / 2


def data_of(folder, paths, **options):
    rows = pd.DataFrame({"path": paths, "participant": range(len(paths)), "label": "live"})
    manifest = saved(rows, folder / "m.csv")
    return NIRDataModule(manifest, detector="none", image_size=32, cache_dir=folder / "cache", **options)


def test_videos_stacks_folders_and_images_share_a_manifest_and_keep_their_depth(tmp_path, monkeypatch):
    frames = np.reshape([scene(seed).astype(np.uint16) * 13 + 7 for seed in range(48)], (4, 12, 32, 32))
    frames[0, 1::2] = 0  # a pulsed light
    write_video(tmp_path / "a.mkv", frames[0], "gray16le")
    tifffile.imwrite(tmp_path / "b.tif", frames[1])
    for number, frame in enumerate(frames[2]):
        write_image(tmp_path / f"c/{number}.png", frame)
    write_image(tmp_path / "d.tif", frames[3, 0])
    paths = ["a.mkv", "d.tif", "b.tif", "c"]
    data = data_of(tmp_path, paths, frames_per_video=2)
    assert list(data.manifest.names) == ["a.mkv#2", "a.mkv#8", "d.tif", "b.tif#3", "b.tif#9", "c#3", "c#9"]
    expected = frames[[0, 0, 3, 1, 1, 2, 2], [2, 8, 0, 3, 9, 3, 9]]
    np.testing.assert_array_equal(data.crops.read(np.arange(7))[:, 0], expected, strict=True)

    assert len(data_of(tmp_path, paths, frames_per_video=3).manifest) == 10
    index = next(tmp_path.glob("cache/nir*/index"))
    index.write_bytes(index.read_bytes()[: -2 * data.crops.records.itemsize])  # within a video's records
    assert len(data_of(tmp_path, paths, frames_per_video=3).manifest) == 10
    monkeypatch.setattr(Clip, "read", None)
    np.testing.assert_array_equal(data_of(tmp_path, paths, frames_per_video=2).crops.read(np.arange(7))[:, 0], expected)


def test_listed_frames_are_all_kept_unless_a_number_is_asked_for(tmp_path):
    paths = [write_image(tmp_path / f"{number}.png", scene(number) * np.uint8(number < 8)).name for number in range(12)]
    rows = pd.DataFrame({"path": sorted(paths), "participant": "p", "label": "live", "video": "v"})
    options = {"detector": "none", "image_size": 32}
    assert len(NIRDataModule(saved(rows, tmp_path / "m.csv"), **options).manifest) == 12
    assert list(NIRDataModule(tmp_path / "m.csv", frames_per_video=2, **options).manifest.names) == ["2.png", "6.png"]


def test_every_unreadable_video_is_named_before_training(tmp_path, cli):
    whole = write_video(tmp_path / "whole.mkv", FRAMES).read_bytes()
    (tmp_path / "cut.mkv").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.mp4").write_text("no video")
    data = data_of(tmp_path, ["cut.mkv", "whole.mkv", "text.mp4", "gone.avi"])
    message = r"(?s)row 2: \S*cut.mkv is cut short.*row 4: \S*text.mp4 is .*row 5: \S*gone.avi: No such file"
    with pytest.raises(PadError, match=message):
        data.prepare_data()
    assert cli("check", tmp_path / "m.csv", status=2).err.count("m.csv, row") == 3


def test_memory_does_not_grow_with_a_videos_length(tmp_path):
    def peak(length):
        write_video(tmp_path / f"{length}.avi", [scene(length, 256)] * length, "yuvj420p", "mjpeg")
        data = data_of(tmp_path, [f"{length}.avi"])
        tracemalloc.start()
        assert len(data.manifest) == 10
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    _, short, long = peak(20), peak(40), peak(400)
    assert long < 1.2 * short


def test_results_by_frame_and_by_video_agree_with_predict(tmp_path, cli):
    for person, label, take in np.ndindex(8, 2, 2):
        frames = [scene(1000 * person + 100 * label + 10 * take + frame) for frame in range(4)]
        if (label, take) == (1, 1):  # too few frames are lit for a decision
            frames = [frames[0], *[0 * frames[0]] * 8]
        write_video(tmp_path / f"data/{('live', 'spoof')[label]}/p{person}/{take}.mkv", frames)
    manifest = tmp_path / "data/m.csv"
    cli("index", manifest.parent, "--pattern", "{label}/{participant}/*", "-o", manifest)
    run = train_tiny("nir", manifest, tmp_path / "run", "data.detector=none", "split.test=0.25")
    samples, scores = run.table("samples"), run.scores("test")
    assert (samples.groupby("video")["split"].nunique() == 1).all()
    assert len(scores) == 2 * (3 * 4 + 1)

    predicted = pd.DataFrame(pad.load(run.folder).predict(manifest)).set_index("path").loc[scores["video"].unique()]
    is_scored, is_live = predicted["score"].notna(), predicted.index.str.startswith("live")
    assert predicted["refusal"][predicted.index.str.match("spoof.*1.mkv")].tolist() == ["too_few_frames"] * 2
    minima = scores.groupby("video")["score"].min()[predicted.index]
    np.testing.assert_allclose(minima[is_scored], predicted["score"][is_scored], atol=1e-4)
    block = run.result["by_video"]["test"]
    assert block["failures"]["attack"] == (~is_scored & ~is_live).sum()
    assert block["bpcer"] == (predicted["decision"][is_scored & is_live] == "attack").mean()
    assert block["apcer"] == (predicted["decision"][is_scored & ~is_live] == "bona_fide").mean()

    fewer = json.loads(cli("evaluate", run.folder, "data.frames_per_video=1", "eval.severities=[1]", "--json").out)
    assert sum(fewer["test"][part][label] for part in ("scored", "failures") for label in ("bona_fide", "attack")) == 8
    cli("report", run.folder, "--gallery")
    page = (run.folder / "report.html").read_text()
    assert "Error rates by video" in page
    assert ".mkv#" in page
