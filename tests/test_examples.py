"""Everything in `examples/`, as its README runs it, on small simulated data."""

import runpy
import signal
import subprocess
import sys
import time

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch

import pad
from pad.config.run import Run
from tests.support import ANY_RANKING, PAD, QUICK, ROOT, TINY, assert_same_results, crops_of, rows_of, saved, weights_of

EXAMPLES = ROOT / "examples"
SMALL = [*QUICK, "data.image_size=32", "data.batch_size=8"]


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")  # an example sets it


def assert_exports(checkpoint, manifest, cli, *options):
    cli("export", checkpoint, ANY_RANKING, *options)
    session = onnxruntime.InferenceSession("model.onnx")
    crops = crops_of(manifest, float(session.get_modelmeta().custom_metadata_map["margin"]))[::7]
    scores = [session.run(None, {"crops": np.float32(crop[None])})[0][0] for crop in crops]
    results = pad.load(checkpoint, trust_code=True).predict(manifest)
    assert_same_results(pad.load("model.onnx").predict(manifest), results, 0.02)  # with no trust, and none of the code
    expected = np.array([own["score"] for own in results[::7]], float)
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert np.isfinite(expected).mean() > 0.7
    return session.get_modelmeta().custom_metadata_map


def test_pixelwise_stops_early_resumes_after_a_kill_and_exports(nir_manifest, cli):
    impatient = ["trainer.callbacks.0.init_args.min_delta=10", "trainer.callbacks.0.init_args.patience=7"]
    settings = [EXAMPLES / "pixelwise/pixelwise.yaml", *SMALL, f"data.manifest={nir_manifest}", *impatient]
    unbroken, killed = pad.fit(*settings, "run.dir=unbroken"), Run("killed")
    assert len(unbroken.read("training")["history"]) == 8
    with subprocess.Popen([*PAD, "train", *settings, "run.dir=killed", "run.checkpoint_minutes=0"]) as first:
        while not killed.best.exists() and first.poll() is None:
            time.sleep(0.005)
        first.kill()
    assert (first.returncode, killed.is_finished) == (-signal.SIGKILL, False)
    assert "Resuming" in cli("train", "killed/config.yaml").err
    torch.testing.assert_close(weights_of(killed), weights_of(unbroken), rtol=0, atol=0)
    assert killed.result == unbroken.result
    assert_exports(killed.folder, nir_manifest, cli, "--trust-code")
    cli("preview", *settings)


def test_pixelwise_sweeps(nir_manifest, cli):
    short = ("trainer.max_epochs=1", "sweep.folds=2", "sweep.workers=1", "run.dir=sweep")
    cli("sweep", EXAMPLES / "pixelwise/sweep.yaml", *SMALL, f"data.manifest={nir_manifest}", *short)
    table = pd.read_csv("sweep/table.csv")
    assert table[["arm", "runs"]].to_numpy().tolist() == [[0, 2], [0.7, 2]]
    assert table["test_auc_mean"].is_unique


def test_thermal_is_a_whole_modality(mwir_manifest, tmp_path, cli):
    rows = rows_of(mwir_manifest).drop(columns=["path_45", "path_90", "path_135"]).rename(columns={"path_0": "path"})
    manifest = saved(rows, tmp_path / "m.csv")
    settings = (EXAMPLES / "thermal/thermal.yaml", *TINY["nir"], f"data.manifest={manifest}")
    run = pad.fit(*settings, "run.report=true", "augment.without=[column_noise]")
    noises = ["blur", "dark_noise", "salt_and_pepper", "column_noise"]
    assert (run.folder.name[:5], [own["noise"] for own in run.result["by_noise"]]) == ("lwir-", noises)
    assert weights_of(run)["levels.offset"] > 1000
    assert assert_exports(run.folder, manifest, cli, "--trust-code")["modality"] == "lwir"
    assert "column_noise" in cli("evaluate", run.folder, "eval.severities=[1]", "--trust-code").out
    assert "--trust-code" in cli("report", run.folder, "--gallery", status=2).err
    assert "does not suit lwir" in cli("train", *settings, "augment.policy=bsc", status=2).err
    cli("preview", *settings)
    cli("check", manifest, "modality=thermal.LongWave", f"run.code_dirs={EXAMPLES}/thermal")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_bare_trainer(nir_manifest, cli, monkeypatch, capsys):
    small = ["--backbone", "test_efficientnet", "--size", "32", "--epochs", "2", "--from-scratch"]
    monkeypatch.setattr(sys, "argv", ["bare_trainer.py", str(nir_manifest), "out", *small])
    runpy.run_path(str(EXAMPLES / "bare_trainer.py"), run_name="__main__")
    assert "test/acer" in capsys.readouterr().out
    assert_exports("out/best.ckpt", nir_manifest, cli)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_linear_probe_example(nir_manifest, frozen_vit, cli, monkeypatch, capsys):
    small = ["--backbone", "test_vit", "--size", "64", "--weights", frozen_vit[2].partition("=")[2]]
    monkeypatch.setattr(sys, "argv", ["linear_probe.py", str(nir_manifest), "out", *small])
    runpy.run_path(str(EXAMPLES / "linear_probe.py"), run_name="__main__")
    assert "test/acer" in capsys.readouterr().out
    assert "ACER" in cli("evaluate", "out/probe.ckpt", f"data.manifest={nir_manifest}", "eval.severities=[]").out
