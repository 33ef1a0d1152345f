import os
import signal
import sys
from typing import NamedTuple

os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and results are exact only at equal threads
os.environ["HF_HUB_OFFLINE"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_CACHE"] = os.devnull  # weights that this machine has downloaded would change the refusals

import pytest
import timm
import torch
from hypothesis import settings

from pad.cli import main
from pad.simulate import simulate
from pad.workflows.export.exporter import export
from tests.support import shared, train_tiny

settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def _own_folders(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    for name in ("XDG_CACHE_HOME", "TORCH_HOME", "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR"):
        os.environ[name] = str(home / name.lower())
    os.environ |= {"NETRC": str(home / "netrc"), "WANDB_BASE_URL": "http://127.0.0.1:9"}
    os.environ.pop("WANDB_API_KEY", None)


@pytest.fixture
def yunet(monkeypatch):
    monkeypatch.setattr(torch.hub, "_hub_dir", str(shared("yunet")))


@pytest.fixture(scope="session")
def nir_manifest(tmp_path_factory):
    return simulate("nir", tmp_path_factory.mktemp("nir"), participants=10, frames=3)


@pytest.fixture(scope="session")
def mwir_manifest(tmp_path_factory):
    return simulate("mwir", tmp_path_factory.mktemp("mwir"), participants=8, frames=2)


@pytest.fixture(scope="session")
def nir_run(nir_manifest, tmp_path_factory):
    return train_tiny("nir", nir_manifest, tmp_path_factory.mktemp("run"), "split.test=0.5")


@pytest.fixture(scope="session")
def nir_onnx(nir_run, tmp_path_factory):
    export(nir_run.folder, file := tmp_path_factory.mktemp("onnx") / "model.onnx")
    return file


@pytest.fixture(scope="session")
def mwir_run(mwir_manifest, tmp_path_factory):
    return train_tiny("mwir", mwir_manifest, tmp_path_factory.mktemp("run"), "split.test=0.25")


@pytest.fixture(scope="session")
def svm_run(mwir_manifest, tmp_path_factory):
    return train_tiny("mwir_svm", mwir_manifest, tmp_path_factory.mktemp("run"), "split.test=0.25")


@pytest.fixture(scope="session")
def frozen_vit(tmp_path_factory):
    """Settings for a tiny transformer, whose random weights stand for published ones."""
    file = tmp_path_factory.mktemp("vit") / "weights.pth"
    torch.manual_seed(0)
    torch.save(timm.create_model("test_vit").state_dict(), file)
    return ("model.backbone=test_vit", "model.pretrained=true", f"model.weights={file}", "data.image_size=64")


@pytest.fixture(scope="session")
def foundation_run(nir_manifest, frozen_vit, tmp_path_factory):
    return train_tiny("nir_foundation", nir_manifest, tmp_path_factory.mktemp("run"), *frozen_vit, "split.test=0.3")


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run `pad` in this process."""

    def run(*arguments, status=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["pad", *map(str, arguments)])
        handler = signal.getsignal(signal.SIGTERM)
        with pytest.raises(SystemExit) as end:
            main()
        signal.signal(signal.SIGTERM, handler)
        ended = Ended(end.value.code, *capsys.readouterr())
        assert ended.status == status, ended.err
        return ended

    return run
