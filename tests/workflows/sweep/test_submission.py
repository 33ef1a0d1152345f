"""What a sweep passes to `sbatch`, which a script replaces here."""

import os
import re

import pytest

from pad.config import load_config
from pad.workflows.sweep import slurm
from pad.workflows.sweep.plan import plan_jobs
from pad.workflows.sweep.spec import read_spec
from tests.support import TINY

SBATCH = """#!/bin/sh
cd "$(dirname "$0")"
id=$((100 + $(ls *.script 2>/dev/null | wc -l)))
cp "$1" $id.script
env > $id.env
echo "Submitted batch job $id"
"""


@pytest.fixture
def submit(nir_manifest, tmp_path, monkeypatch):
    """Submits a sweep of `run_count` runs while the jobs `queued_ids` are in the queue, without waiting for it."""
    (tmp_path / "sweep.yaml").write_text("base: nir\nslurm: {partition: test, parallel: 2}")
    for name in ("sbatch", "srun"):
        (tmp_path / name).write_text(SBATCH if name == "sbatch" else "")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_POLL_SECONDS", 0)

    def submit_sweep(run_count, queued_ids=(), *overrides):
        settings = [
            f"data.manifest={nir_manifest}",
            f"run.dir={tmp_path}/runs",
            f"sweep.seeds={list(range(run_count))}",
        ]
        spec = read_spec(tmp_path / "sweep.yaml", [*TINY["nir"], *settings, *overrides])
        queues = [set(queued_ids)]
        monkeypatch.setattr(slurm, "_queue", lambda: queues.pop() if queues else set())
        list(slurm.run_on_slurm(plan_jobs(spec), spec.options.slurm, spec.folder))

    return submit_sweep


def read_options(directory, name):
    return ["".join(re.findall(f"--{name}=(.*)", path.read_text())) for path in sorted(directory.glob("*.script"))]


def read_environment(directory):
    return dict(line.partition("=")[::2] for line in (directory / "100.env").read_text().splitlines())


def test_arrays_of_one_sweep_never_overlap(submit, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_MAX_ARRAY", 3)
    submit(6)
    submit(8, ["100_0", "100_1", "100_2", "101_0", "101_1", "101_2", "7_0"])
    submit(2, ["102_1"])
    assert read_options(tmp_path, "array") == ["0-2%2", "0-2%2", "0-1%2", "0-1%2"]
    assert read_options(tmp_path, "dependency") == ["", "afterany:100", "afterany:100:101", "afterany:102"]


def test_jobs_inherit_configuration_but_no_variables_of_the_submitting_job(submit, tmp_path, monkeypatch):
    job_variables = dict.fromkeys(["SLURM_JOB_ID", "SLURM_PROCID", "SLURM_MEM_PER_CPU", "SLURMD_NODENAME", "RANK"], "3")
    configuration = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "SLURM_CLUSTERS": "test", "SBATCH_ACCOUNT": "lab"}
    for name, value in (job_variables | configuration).items():
        monkeypatch.setenv(name, value)
    submit(1)
    environment = read_environment(tmp_path)
    assert not job_variables.keys() & environment.keys()
    assert configuration.items() <= environment.items()
    assert job_variables.items() <= os.environ.items()


def test_user_defaults_are_inherited_outside_a_job(submit, tmp_path, monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    monkeypatch.setenv("SLURM_HINT", "nomultithread")
    submit(1)
    assert read_environment(tmp_path)["SLURM_HINT"] == "nomultithread"


def test_wandb_mode_reaches_jobs_without_the_environment(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    submit(1, (), "wandb.mode=online")
    assert load_config(next(tmp_path.glob("runs/slurm/*.yaml"))).wandb.mode == "offline"
