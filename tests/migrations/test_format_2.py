"""What format 2 stored opens whole. scripts/make_format_2_fixture.py made the archive at that release."""

import json
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest

import pad
from pad.config.run import Run
from tests.support import ANY_RANKING, ROOT, contents

ARCHIVE = ROOT / "tests/stored/format-2.zip"
with ZipFile(ARCHIVE) as archive:
    EXPECTED = json.loads(archive.read("expected.json"))


@pytest.fixture(autouse=True)
def stored_directory(tmp_path, monkeypatch):
    shutil.unpack_archive(ARCHIVE, tmp_path)
    for file in (*tmp_path.rglob("*.yaml"), *tmp_path.rglob("*.json")):
        file.write_text(file.read_text().replace("FOLDER", str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("stored_network", None)


def assert_stored_predictions(model_path, stored_name):
    expected = pd.DataFrame(EXPECTED["predictions"][stored_name])
    actual = pd.DataFrame(pad.load(model_path, trust_code=True).predict(EXPECTED["manifests"][stored_name]))
    assert expected["score"].notna().mean() > 0.9
    pd.testing.assert_frame_equal(actual[list(expected)], expected, atol=1e-3)


@pytest.mark.parametrize("name", sorted(EXPECTED["predictions"]))
def test_checkpoints_and_onnx_files_keep_their_predictions(name):
    assert_stored_predictions(name, name)


def test_a_checkpoint_exports_with_its_predictions(cli):
    cli("export", "runs/component", "--trust-code", ANY_RANKING)
    assert_stored_predictions("model.onnx", "runs/component")


@pytest.mark.parametrize("name", EXPECTED["commands"])
def test_a_finished_run_is_returned_evaluated_and_reported(name, cli):
    run = Run(f"runs/{name}")
    stored_files = contents(run.folder)
    assert "ACER" in cli("train", run.folder / "config.yaml").out
    assert contents(run.folder) == stored_files
    evaluation = json.loads(cli("evaluate", run.folder, "eval.severities=[]", "--json", "--trust-code").out)
    for block in ("test", "test_noisy"):
        for rate in ("acer", "auc"):
            assert evaluation[block][rate] == run.result[block][rate]
    cli("report", run.folder)
    assert "Test ACER" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("name", ["calibrated", "final"])
def test_a_run_without_a_test_split_is_reported(name, cli):
    cli("report", f"runs/{name}")
    assert "threshold" in Path(f"runs/{name}/report.html").read_text()


def test_a_stopped_run_ends_as_it_would_have(cli):
    assert "Resuming" in cli("train", "runs/stopped/config.yaml").err
    resumed, unbroken = Run("runs/stopped"), Run("runs/component")
    for block in ("val", "test", "test_noisy"):
        np.testing.assert_allclose(resumed.scores(block)["score"], unbroken.scores(block)["score"], atol=1e-3)


def test_a_sweep_is_reported_and_keeps_its_rates(cli):
    stored_table = pd.read_csv("sweep/table.csv").select_dtypes("number")
    Path("sweep/table.csv").unlink()
    cli("report", "sweep")
    pd.testing.assert_frame_equal(pd.read_csv("sweep/table.csv")[list(stored_table)], stored_table)
    assert pad.finalize("sweep", "runs/final", "run.report=false").result == Run("runs/final").result
