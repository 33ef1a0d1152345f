"""The commands of docs/datasets.md, on small made-up folders with each data set's real layout and lists."""

import itertools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from pad.config.run import Run
from tests.support import ROOT, TINY, scene, write_image, write_video

PAGE = (ROOT / "docs/datasets.md").read_text()
NAMES = re.findall(r"^\| \[([\w-]+)\]\(#", PAGE, re.M)
PEOPLE = {"train": range(1, 6), "val": range(21, 23), "test": range(36, 38)}
SEEDS = itertools.count()


def colour():
    return np.dstack([scene(next(SEEDS)) for _ in range(3)])


def streams(pattern, names=("color", "depth", "ir")):
    paths = [pattern.format(name) for name in names]
    for path, pixels in zip(paths, (colour(), scene(next(SEEDS), 24), scene(next(SEEDS), 24)), strict=True):
        write_image(Path(path), pixels)
    return paths


def write_list(path, lines):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes("".join(f"{line}\r\n" for line in lines).encode())


# Each makes its folder, and returns whether each test sample is bona fide, by a part of its name.


def nuaa():
    for (kind, folder), (split, session) in itertools.product(
        (("client", "ClientRaw"), ("imposter", "ImposterRaw")), (("train", 1), ("test", 3))
    ):
        names = [f"{one:04}\\{one:04}_00_00_{session:02}_{frame}.jpg" for one in range(1, 6) for frame in (0, 101)]
        for name in names:
            write_image(Path(folder, name.replace("\\", "/")), colour())
        write_list(f"{kind}_{split}_raw.txt", names)
    return {"ClientRaw/": (True, 10), "ImposterRaw/": (False, 10)}


def casia_surf():
    kinds = (("real_part", "real", 1), ("fake_part", "04_en_b", 0), ("fake_part", "05_enm_s", 0))
    lines = [
        " ".join([*streams(f"Training/{part}/CLKJ_AS{one:04}/{kind}.rssdk/{{}}/{frame}.jpg"), str(label)])
        for one, (part, kind, label), frame in itertools.product(PEOPLE["train"], kinds, (11, 101))
    ]
    write_list("train_list.txt", lines)
    for name, folder in (("val", "Val"), ("test", "Testing")):
        lines = [" ".join([*streams(f"{folder}/000{n % 2}/{n:06}-{{}}.jpg"), f"{n % 2}.0"]) for n in range(8)]
        write_list(f"{name}_private_list.txt", lines)
    return {"Testing/0001/": (True, 4), "Testing/0000/": (False, 4)}


def cefa():
    names = ("profile", "depth", "ir")
    lines = [
        f"{streams(f'train/1_{one:03}_{kind}/{{}}/{frame:04}.jpg', names)[0]} {label}"
        for one, (kind, label), frame in itertools.product(PEOPLE["train"], (("1_1_1", 1), ("3_1_4", 0)), (1, 2))
    ]
    write_list("4@1_train.txt", lines)
    for folder, numbers in (("dev", (3000, 3001)), ("test", (0, 1))):
        for number, frame in itertools.product(numbers, (1, 2, 3)):
            streams(f"{folder}/{number:06}/{{}}/{frame:04}.jpg", names)
        write_list(f"4@1_{folder}_res.txt", [f"{folder}/{number:06} {number % 2}" for number in numbers])
    return {"test/000001/": (True, 3), "test/000000/": (False, 3)}


def oulu_npu():
    for split, folder in (("train", "Train"), ("val", "Dev"), ("test", "Test")):
        lines = []
        for one, kind in itertools.product(PEOPLE[split], (1, 2, 5)):
            name = f"1_1_{one:02}_{kind}"
            write_video(Path(f"{folder}_files/{name}.avi"), [colour(), colour()], "yuvj420p", "mjpeg")
            Path(f"{folder}_files/{name}.txt").write_text("0,9,9,20,9\n")  # where the eyes are
            lines.append(f"{'+1' if kind == 1 else -2 if kind == 5 and split == 'test' else -1},{name}")
        write_list(f"Protocols/Protocol_1/{folder}.txt", lines)
    return {"_1.avi#": (True, 4), "_2.avi#": (False, 4), "_5.avi#": (False, 4)}


def celeba_spoof():
    for split, suffix in (("train", "jpg"), ("test", "png")):
        lines = []
        for one, (label, kind), _ in itertools.product(PEOPLE[split], enumerate(("live", "spoof")), range(2)):
            file = write_image(Path(f"Data/{split}/{one}/{kind}/{next(SEEDS):06}.{suffix}"), colour())
            file.with_name(f"{file.stem}_BB.txt").write_text("61 45 61 112 0.99\n")
            lines.append(f"{file} {label}")
        write_list(f"metas/intra_test/{split}_label.txt", lines)
    return {"/live/": (True, 4), "/spoof/": (False, 4)}


@pytest.mark.parametrize("name", NAMES)
def test_from_the_download_to_a_finished_run(name, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = globals()[name.lower().replace("-", "_")]()
    block = re.search(rf"^## {name}\n\n```console\n(.*?)```", PAGE, re.M | re.S)[1]
    index, train = (shlex.split(line)[2:] for line in block.replace("\\\n", "").splitlines())
    cli(*index)
    cli(*train, *TINY["nir"], "data.detector=none", "trainer.max_epochs=1", "run.dir=run")
    run = Run.finished("run")
    scores = run.scores("test")
    assert len(scores) == sum(count for _, count in expected.values())
    for part, (is_bona_fide, count) in expected.items():
        assert scores["is_bonafide"][scores["test_label"].str.contains(part)].tolist() == [is_bona_fide] * count
    assert "red, green and blue" in run.result["input"]
    assert ("by_video" in run.result) == (name in ("CeFA", "OULU-NPU"))
    if name == "OULU-NPU":
        assert set(run.result["test"]["apcer_by_attack"]) == {"print", "replay"}
