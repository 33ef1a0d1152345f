"""Colour and several streams, on data in which only they tell the classes apart."""

import json

import cv2
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import timm
import torch

import pad
from pad.augment import Draws, policies
from pad.data.images import read_image
from pad.data.indexing.indexer import index_folder
from pad.datamodules import NIRDataModule, Treatment
from pad.errors import PadError
from pad.labels import POLICIES
from pad.modalities import Streams
from pad.report.sweep import SweepReport
from pad.train import train
from pad.workflows.sweep.plan import plan_jobs, write_plan
from pad.workflows.sweep.spec import read_spec
from tests.support import TINY, assert_same_results, rows_of, saved, scene, train_tiny, write_image, write_video
from tests.workflows.export.test_runtimes import in_onnxruntime, in_opencv, in_openvino

LEARN = ("data.detector=none", "trainer.max_epochs=5", "split.test=0.3", "augment.policy=none", "optim.lr=0.003")
Y, X = np.mgrid[-1:1:32j, -1:1:32j]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    """Attacks are flat in depth and bluish in colour. Their grey levels are like those of bona fide faces."""
    folder, rng = tmp_path_factory.mktemp("streams"), np.random.default_rng(0)
    for number in range(160):
        is_live, stem = number % 2, f"{('spoof', 'live')[number % 2]}/p{number // 16}/{{}}/{number}.png"
        tint = rng.uniform(12, 20) * (1 if is_live else -1) * np.array([-1, -0.315, 1])  # blue first; no change of grey
        distance = rng.uniform(580, 620) + rng.uniform(-10, 10) * X + 60 * is_live * (X**2 + Y**2 - 0.5)
        depth = np.where(np.abs(X) > 0.9, 5000 * (Y > 0), distance)  # a wall, and no measurement
        write_image(folder / stem.format("ir"), scene(number))
        write_image(folder / stem.format("depth"), depth.astype(np.uint16))
        write_image(folder / stem.format("color"), np.rint(scene(1000 + number)[..., None] + tint).astype(np.uint8))
    index_folder(folder, ["{label}/{participant}/{stream}/*"], folder / "m.csv", None, {})
    return folder / "m.csv"


@pytest.fixture(scope="module")
def fused(manifest, tmp_path_factory):
    """With weights, so that its refusals have a frozen network of five channels."""
    folder = tmp_path_factory.mktemp("fused")
    torch.manual_seed(0)
    torch.save(timm.create_model("test_efficientnet").state_dict(), folder / "w.pth")
    weights = ("model.pretrained=true", f"model.weights={folder}/w.pth", "augment.policy=mixed")
    return train_tiny("nir", manifest, folder / "run", *LEARN, *weights, "data.streams=[depth,ir,rgb]")


def test_colour_is_used_and_its_loss_is_told(manifest, tmp_path, cli):
    rows = rows_of(manifest).rename(columns={"path_rgb": "path"}).drop(columns="path_ir")
    single = saved(rows, tmp_path / "m.csv")
    grey = train_tiny("nir", single, tmp_path / "grey", *LEARN)
    colour = train_tiny("nir", single, tmp_path / "colour", *LEARN, "data.color=true")
    assert colour.result["test"]["auc"] > 0.98 > 0.75 > grey.result["test"]["auc"]
    assert (grey.result["input"], colour.result["input"]) == ("one grey channel, 8-bit", "red, green and blue, 8-bit")
    notes = " ".join(grey.result["notes"])
    assert "160 of 160 samples are in colour, and were turned grey" in notes
    assert "does not see path_depth" in notes

    file, model = rows["path"][0], pad.load(colour.folder)
    by_file, by_array, as_grey = model.predict([file, cv2.imread(file, cv2.IMREAD_COLOR_RGB), read_image(file)])
    assert by_file["score"] == pytest.approx(by_array["score"], abs=1e-5)
    assert "trained on colour images" in as_grey["error"]


def test_depth_is_used(manifest, tmp_path):
    without, having = (
        train_tiny("nir", manifest, tmp_path / streams, *LEARN, f"data.streams={streams}").result
        for streams in ("ir", "ir,depth")
    )
    assert having["test"]["auc"] > 0.98 > 0.75 > without["test"]["auc"]
    assert having["input"] == "ir (grey) + depth (distance), 8-bit + 16-bit"


def test_each_stream_has_its_own_levels_and_no_level_is_lost(manifest):
    data = NIRDataModule(manifest, streams=["ir", "depth", "rgb"], detector="none", image_size=32)
    data.setup()
    ir, depth, rgb = data.manifest.files[0]
    expected = [read_image(ir), read_image(depth), *cv2.imread(rgb, cv2.IMREAD_COLOR_RGB).transpose(2, 0, 1)]
    np.testing.assert_array_equal(data.crops.read(np.array([0]))[0], expected)
    scales = data.levels.scale.flatten()
    assert scales[[0, 2, 3, 4]].tolist() == [255] * 4
    assert 60 < scales[1] < 200  # the faces, without the wall at 5000


@pytest.mark.parametrize("policy", POLICIES[1:])
def test_noise_touches_light_and_not_depth_and_geometry_moves_all_alike(policy):
    modality = Streams(streams=["ir", "depth", "rgb"])
    crops = torch.from_numpy(np.stack([scene(seed) / np.float32(255) for seed in range(24)]))[:, None].repeat(
        1, 5, 1, 1
    )
    treatment, draws = Treatment(policy, modality.training_noises()), Draws.from_keys(np.arange(24, dtype=np.uint64))
    images, _ = modality.treat(crops.clone(), modality.make_levels(), draws, treatment)
    assert [not torch.equal(*pair) for pair in zip(images.unbind(1), crops.unbind(1), strict=True)] == [
        channel != 1 or policy in ("geometric", "robust") for channel in range(5)
    ]
    if policy == "robust":
        torch.testing.assert_close(images[:, 1], policies.reframed(crops, draws)[:, 1])
    if policy == "geometric":
        torch.testing.assert_close(images, images[:, :1].expand_as(images))


@pytest.mark.parametrize("streams", [["ir", "depth"], ["depth"]])
def test_one_box_serves_streams_of_any_size_in_videos_too(streams, tmp_path):
    frames = np.zeros((3, 96, 128), np.uint8)
    frames[:, 32:96, 64:128] = [scene(seed, 64) for seed in range(3)]
    write_video(tmp_path / "ir.mkv", frames)
    write_video(tmp_path / "depth.mkv", halved := frames[:, ::2, ::2].astype(np.uint16) * 9, "gray16le")
    row = {"path_depth": "depth.mkv", "path_ir": "ir.mkv", "participant": "p", "label": "live"}
    rows = pd.DataFrame([row | {"x1": 64, "y1": 32, "x2": 128, "y2": 96}])
    options = {"streams": streams, "margin": 0, "image_size": 32}
    data = NIRDataModule(saved(rows, tmp_path / "m.csv"), **options)
    np.testing.assert_array_equal(data.crops.read(np.arange(3))[:, -1], halved[:, 16:, 32:])

    write_video(tmp_path / "depth.mkv", halved[:, :, :32], "gray16le")
    with pytest.raises(PadError, match="one box cannot serve them"):
        NIRDataModule(saved(rows.assign(y1=72, x1=104), tmp_path / "m.csv"), **options).prepare_data()
    write_video(tmp_path / "depth.mkv", halved[:1], "gray16le")
    with pytest.raises(PadError, match="differ in their number of frames"):
        NIRDataModule(tmp_path / "m.csv", **options).prepare_data()


def test_every_way_to_predict_gives_the_score_files_scores(fused, manifest, cli, tmp_path):
    scores = fused.scores("test").dropna(subset="score")[::6]
    rows = rows_of(manifest).set_index(pd.read_csv(manifest)["path_ir"]).loc[scores["test_label"]]
    files = [{name: row[f"path_{name}"] for name in ("rgb", "ir", "depth")} for _, row in rows.iterrows()]
    arrays = [
        [read_image(own["depth"]), read_image(own["ir"]), cv2.imread(own["rgb"], cv2.IMREAD_COLOR_RGB)] for own in files
    ]
    model = pad.load(fused.folder)
    in_folder = {own["path"]: own for own in json.loads(cli("predict", fused.folder, manifest.parent, "--json").out)}
    ways = (
        model.predict(saved(rows, tmp_path / "m.csv")),
        model.predict(files),
        model.predict(arrays),
        model.predict([file for own in files for file in own.values()]),
        [in_folder[own["depth"]] for own in files],
    )
    for results in ways:
        np.testing.assert_allclose([own["score"] for own in results], scores["score"], atol=1e-3)

    crops = np.float32([np.dstack(own).transpose(2, 0, 1) for own in arrays])
    cli("export", fused.folder, "-o", file := str(tmp_path / "model.onnx"))
    assert "depth (distance) + ir" in onnxruntime.InferenceSession(file).get_modelmeta().custom_metadata_map["input"]
    depth, ir, rgb = arrays[0]
    unequal = [cv2.resize(depth, (50, 44), interpolation=cv2.INTER_NEAREST), ir, cv2.resize(rgb, (70, 64))]
    odd = [unequal, [depth * 8, ir, rgb], [np.uint8(depth // 8), ir, rgb], [depth, 0 * ir, rgb], [depth, ir, ir]]
    inputs = [tmp_path / "m.csv", *files, *odd]
    assert_same_results(pad.load(file).predict(inputs), expected := model.predict(inputs), 0.02)
    assert expected[-len(odd)]["score"] is not None
    for runtime in (in_onnxruntime, in_openvino, in_opencv):
        found = np.reshape(runtime(file, [*crops, crops[0] * np.float32([8, 1, 1, 1, 1])[:, None, None]]), (-1, 2))[
            :, 0
        ]
        np.testing.assert_allclose(found, [*scores["score"], np.nan], atol=0.02, err_msg=runtime.__name__)


def test_a_wrong_stream_gets_no_score(fused, manifest):
    row, model = rows_of(manifest).iloc[0], pad.load(fused.folder)
    good = {"depth": read_image(row["path_depth"]), "ir": row["path_ir"], "rgb": row["path_rgb"]}
    changes = (
        {"depth": np.uint8(good["depth"] // 8)},
        {"depth": good["depth"] * 8},
        {"ir": np.zeros((32, 32), np.uint8)},
    )
    shallow, scaled, dark = model.predict([good | change for change in changes])
    assert "its path_depth is 8-bit" in shallow["error"]
    assert "its path_depth levels reach" in scaled["error"]
    assert dark["refusal"] == "blank"
    assert "one file for each of depth, ir, rgb" in model.predict(row["path_ir"])[0]["error"]
    with pytest.raises(PadError, match="takes the streams depth, ir, rgb"):
        model.predict({"ir": row["path_ir"]})


def test_a_missing_stream_is_named_with_the_way_on(manifest, nir_manifest):
    with pytest.raises(PadError, match=r"data\.streams=\[ir,rgb,depth\]"):
        NIRDataModule(manifest)
    with pytest.raises(PadError, match="no 'path_ir' column"):
        NIRDataModule(nir_manifest, streams=["ir"])


def test_the_shipped_sweep_pairs_each_stream_with_their_fusion(manifest, tmp_path, cli):
    settings = [*TINY["nir"], "trainer.max_steps=1", f"data.manifest={manifest}"]
    spec = read_spec("streams", [*settings, "sweep.folds=null", f"run.dir={tmp_path}"])
    write_plan(spec, jobs := plan_jobs(spec))
    runs = [train(job.config) for job in jobs]
    changes = SweepReport(tmp_path).changes
    assert list(changes) == ["depth", "rgb", "fusion"]
    assert all(own["test_noisy"] for own in changes.values())
    assert runs[1].scores("test")["score"].equals(runs[1].scores("test_noisy")["score"])
    cli("preview", "nir", *settings, "data.detector=none", "data.streams=[ir,depth,rgb]", "-o", tmp_path / "p.png")
    assert "will be fed ir (grey) + rgb" in cli("check", manifest).out


def test_depth_holes_are_refused_by_a_model_that_saw_none(fused, manifest, cli, tmp_path):
    row = rows_of(manifest).iloc[0]
    capture = {name: cv2.imread(row[f"path_{name}"], cv2.IMREAD_UNCHANGED) for name in ("depth", "ir")}
    capture["rgb"] = cv2.imread(row["path_rgb"], cv2.IMREAD_COLOR_RGB)
    with_holes = capture | {"depth": capture["depth"] * (np.random.default_rng(0).random((32, 32)) > 0.05)}
    cli("export", fused.folder, "-o", output := tmp_path / "model.onnx")
    for model in (fused.folder, output):
        assert [result.get("refusal") for result in pad.load(model).predict([capture, with_holes])] == [
            None,
            "depth_holes",
        ]
    crops = np.float32([[part["depth"], part["ir"], *part["rgb"].transpose(2, 0, 1)] for part in (capture, with_holes)])
    assert np.isnan(onnxruntime.InferenceSession(output).run(None, {"crops": crops})[0]).tolist() == [False, True]
