import json
import os
import random
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from pad.config.loading import SWEEPS, recipe_names
from pad.config.run import Run
from pad.report.arms import best_arms, read_arms
from pad.train import train
from pad.workflows.sweep import slurm
from pad.workflows.sweep.local import plan_slots, visible_gpus
from pad.workflows.sweep.plan import plan_jobs, write_plan
from pad.workflows.sweep.spec import SweepSettings, read_spec
from pad.workflows.sweep.worker import Slot, threads_for
from tests.support import PAD, QUICK, TINY, contents, rows_of, saved

POLICIES = "base: nir\ngrid:\n  augment.policy: [none, mixed]\nfolds: 3\nworkers: 1\n"


def arguments(folder, manifest, text=POLICIES):
    folder.mkdir(exist_ok=True)
    (folder / "sweep.yaml").write_text(text)
    return ["sweep", folder / "sweep.yaml", *TINY["nir"], f"data.manifest={manifest}", f"run.dir={folder}"]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def unbroken(nir_manifest, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    subprocess.run([*PAD, *arguments(folder, nir_manifest)], check=True, capture_output=True)
    return folder


@pytest.mark.parametrize("name", sorted({*recipe_names(SWEEPS)} - {"streams", "domains"}))  # those have their own tests
def test_shipped_sweeps_plan_and_train(name, request, tmp_path):
    manifest = request.getfixturevalue("mwir_manifest" if "mwir" in name else "nir_manifest")
    size = "data.image_size=56" if "mwir" in name else "data.image_size=32"
    jobs = plan_jobs(
        read_spec(name, [*QUICK, size, "trainer.max_steps=1", f"data.manifest={manifest}", f"run.dir={tmp_path}"])
    )
    counts = {
        "noise": 105,
        "contrast": 189,
        "mwir": 28,
        "mwir_head": 126,
        "mwir_blocks": 70,
        "noise_ablation": 91,
        "backbones": 35,
    }
    assert len({job.id for job in jobs}) == counts[name]
    assert train(jobs[-1].config).result["id"] == jobs[-1].id


def test_the_table_is_made_of_the_runs(unbroken):
    _, arms = read_arms(unbroken)
    table = pd.read_csv(unbroken / "table.csv", index_col="arm")
    pooled = {}
    for arm in arms:
        acers = [run.result["test_noisy"]["acer"] for run in arm.runs.values()]
        assert table.loc[arm.name, ["test_noisy_acer_mean", "test_noisy_acer_sd"]].tolist() == pytest.approx(
            [np.mean(acers), np.std(acers, ddof=1)], abs=1e-5
        )
        rows = pd.concat(run.scores("test").assign(threshold=run.result["threshold"]) for run in arm.runs.values())
        assert (len(rows), rows["test_label"].is_unique) == (120, True)
        rows = rows.dropna(subset="score")
        wrong = ((rows["score"] >= rows["threshold"]) != rows["is_bonafide"]).groupby(rows["attack_type"]).mean()
        pooled[arm.name] = (wrong[""] + wrong.drop("").max()) / 2
    assert table.loc["mixed", "test_acer_change"] == pytest.approx(pooled["mixed"] - pooled["none"], abs=1e-5)
    assert best_arms(arms)[0].name == table["val_common_acer_mean"].idxmin()
    assert all(
        (unbroken / name).stat().st_size for name in ("report.html", "table.md", "table.tex", "figures/arms.pdf")
    )


def test_killed_five_times_it_ends_with_the_same_table(unbroken, nir_manifest, tmp_path):
    command = [*PAD, *arguments(tmp_path, nir_manifest), f"data.cache_dir={tmp_path}/cache", "run.checkpoint_minutes=0"]
    moments = random.Random(0)

    def activity():
        return sum(path.read_text().count("\n") for path in tmp_path.glob("logs/*"))

    for _ in range(5):
        lines = activity() + moments.randint(1, 3)
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, start_new_session=True
        ) as sweep:
            wait_for(lambda lines=lines: activity() >= lines)
            time.sleep(moments.uniform(0, 0.1))
            os.killpg(sweep.pid, signal.SIGKILL)
        assert sweep.returncode == -signal.SIGKILL
    subprocess.run(command, check=True, capture_output=True)
    assert (tmp_path / "table.csv").read_text() == (unbroken / "table.csv").read_text()


def test_new_arms_run_alone_and_survive_a_failure_and_a_dead_worker(unbroken, nir_manifest, tmp_path):
    folder = shutil.copytree(unbroken, tmp_path / "sweep")
    before = {path: content for path, content in contents(folder).items() if path.name.endswith(".ckpt")}
    text = "base: nir\nfolds: 3\nworkers: 1\n"
    text += "arms:\n  renamed: {augment.policy: mixed}\n  wild: {optim.lr: 1e30}\n  =1+1: {augment.policy: bsc}\n"
    with subprocess.Popen(
        [*PAD, *arguments(folder, nir_manifest, text)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as sweep:
        wait_for(lambda: len(list(folder.glob("logs/*"))) > 6)
        for child in Path(f"/proc/{sweep.pid}/task/{sweep.pid}/children").read_text().split():
            if "spawn_main" in Path(f"/proc/{child}/cmdline").read_text():
                os.kill(int(child), signal.SIGKILL)
        messages = sweep.stderr.read()
    assert sweep.returncode == 1
    assert "3 finished, 6 to go" in messages
    assert messages.count("became NaN") == 3
    assert pd.read_csv(folder / "table.csv")[["arm", "runs"]].to_numpy().tolist() == [["renamed", 3], ["'=1+1", 3]]
    assert before.items() <= contents(folder).items()
    for name in ("sweep.json", "table.csv", "table.md", "table.tex", "summary.json", "report.html", "figures/arms.pdf"):
        assert (folder / "previous/1" / name).read_bytes() == (unbroken / name).read_bytes()  # it had the arm `none`


def test_other_data_is_rejected_and_changes_nothing(unbroken, nir_manifest, cli, tmp_path):
    directory = shutil.copytree(unbroken, tmp_path / "sweep")
    before = contents(directory)
    other_manifest = saved(rows_of(nir_manifest)[1:], tmp_path / "other.csv")
    assert "holds a sweep on other data" in cli(*arguments(directory, other_manifest), status=2).err
    assert contents(directory) == before


def test_extending_and_repeating_archive_nothing(unbroken, nir_manifest, cli, tmp_path):
    directory = shutil.copytree(unbroken, tmp_path / "sweep")
    cli(*arguments(directory, nir_manifest))
    spec = read_spec(directory / "sweep.yaml", [*arguments(directory, nir_manifest)[2:], "sweep.seeds=[0,1]"])
    write_plan(spec, plan_jobs(spec))
    cli(*arguments(directory, nir_manifest))  # the runs that it drops have no results
    assert not (directory / "previous").exists()
    assert (directory / "table.csv").read_text() == (unbroken / "table.csv").read_text()


def test_directory_with_unrelated_outputs_is_rejected(nir_manifest, cli, tmp_path):
    (tmp_path / "table.csv").write_text("unrelated")
    assert "contains table.csv but no sweep.json" in cli(*arguments(tmp_path, nir_manifest), status=2).err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid: {augment.policy: [none, mixd]}", "Did you mean 'mixed'"),
        ("grid: {augment.polcy: [none]}", "Did you mean 'augment.policy'"),
        ("grid: {augment.policy: none}", "needs a list"),
        ("grid: {split.hold_out_attack: [paper, glass]}", "glass is not in"),
        ("grid: {data.image_size: [32, 64]}", "both varied and fixed"),
        ("fold: 3", "Did you mean 'folds'"),
        ("folds: 11", "cannot be split"),
        ("baseline: nobody", "not an arm"),
        (f"seeds: {list(range(200))}\ngrid: {{optim.lr: {list(range(200))}}}", "40,000 runs"),
    ],
    ids=lambda value: value[:30],
)
def test_nothing_starts_unless_every_run_is_valid(text, message, nir_manifest, cli, tmp_path):
    assert message in cli(*arguments(tmp_path, nir_manifest, f"base: nir\n{text}"), status=2).err
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.yaml"]


def test_a_dry_run_lists_the_runs(nir_manifest, cli, tmp_path):
    assert cli(*arguments(tmp_path, nir_manifest), "sweep.seeds=[4,5]", "--dry-run").out.count("new") == 12
    assert [path.name for path in tmp_path.iterdir()] == ["sweep.yaml"]


def test_seeds_in_the_grid_are_repeats_of_one_arm(tmp_path):
    (tmp_path / "a.yaml").write_text("base: nir\ngrid: {seed: [3, 4]}")
    assert [own.title for own in read_spec(tmp_path / "a.yaml").variants] == ["base, seed 3", "base, seed 4"]


def test_workers_get_their_own_gpu_and_cores(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, 5")
    slots = plan_slots(SweepSettings(runs_per_gpu=2), visible_gpus(2), range(8))
    assert slots == [Slot("3", [0, 1]), Slot("5", [2, 3]), Slot("3", [4, 5]), Slot("5", [6, 7])]
    assert plan_slots(SweepSettings(workers=3), [], [4, 6]) == [Slot("", [4]), Slot("", [6]), Slot("", [4])]


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("2,1", 2), ("64", 4), ("", 4)])
def test_a_worker_uses_no_more_threads_than_the_user_allows(asked, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert threads_for(Slot("", [0, 1, 2, 3])) == threads


POISONED = """
import pad.train

def train(config, train=pad.train.train, errors=[]):
    if errors or config.seed == 0:
        errors.append(1)
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    return train(config)

pad.train.train = train
"""


def test_a_cuda_error_costs_only_its_own_run(nir_manifest, cli, tmp_path, monkeypatch):
    """As on a GPU, every later run in that process would fail too."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nif 'spawn_main' in str(sys.orig_argv): exec({POISONED!r})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = arguments(tmp_path / "sweep", nir_manifest, "base: nir\nseeds: [0, 1, 2]\nworkers: 1")
    assert cli(*command, "trainer.max_steps=1", status=1).err.count("CUDA error") == 1
    assert len(list(tmp_path.glob("sweep/*/result.json"))) == 2


def test_the_queue_is_read_whole_whatever_the_users_filters(tmp_path, monkeypatch):
    script = '#!/bin/sh\n[ -n "$SQUEUE_STATES" ] || echo 1_0\ncase "$*" in *--all*) echo 2_0;; esac\n'
    (tmp_path / "squeue").write_text(script)
    (tmp_path / "squeue").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SQUEUE_STATES", "RUNNING")
    assert slurm._queue() == {"1_0", "2_0"}


def has_test_cluster():
    """Only the cluster of scripts/start_slurm.sh, never a real one."""
    return "SLURM_CONF" in os.environ and "PartitionName=pad-test" in Path(os.environ["SLURM_CONF"]).read_text()


@pytest.mark.skipif(not has_test_cluster(), reason="needs the Slurm that scripts/start_slurm.sh starts")
def test_slurm_runs_an_array_and_requeues_a_preempted_run(nir_manifest, tmp_path):
    (tmp_path / "mine.py").write_text("def dim(images):\n    return images / 2")
    text = "base: nir\nseeds: [0, 1]\nslurm: {partition: pad-test, gpus: 0, cpus: 1, minutes: 30}\n"
    text += "set: {augment.noises: [mine.dim]}"  # found beside this file, which the jobs never read
    command = [*PAD, *arguments(tmp_path, nir_manifest, text), "trainer.max_epochs=30"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as first:
        wait_for(lambda: list(tmp_path.glob("*/last.ckpt")))
        run = Run(next(tmp_path.glob("*/last.ckpt")))
        jobs = json.loads((tmp_path / "slurm/jobs.json").read_text())["jobs"]
        subprocess.run(["scancel", "--signal=USR2", jobs[run.folder.name]], check=True)
        first.kill()
    job = jobs[run.folder.name]
    wait_for(lambda: subprocess.check_output(["squeue", "-h", "-o%t", f"-j{job}"], text=True).strip() == "PD")
    subprocess.run(["scontrol", "hold", job], check=True)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as second:
        sent = next(line for line in second.stderr if line.startswith("Sent"))
        subprocess.run(["scontrol", "release", job], check=True)
        second.communicate(timeout=400)
    assert (second.returncode, sent[:11]) == (0, "Sent 0 runs")
    log = (tmp_path / "logs" / f"{run.folder.name}.log").read_text()
    assert "Stopped after saving" in log
    assert "Resuming" in log
    assert pd.read_csv(tmp_path / "table.csv")["runs"].tolist() == [2]


@pytest.mark.skipif(not has_test_cluster(), reason="needs the Slurm that scripts/start_slurm.sh starts")
def test_slurm_runs_one_job_at_a_time_across_arrays_from_inside_a_job(nir_manifest, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(slurm, "_MAX_ARRAY", 1)
    # If the jobs inherited this count, their `srun` would request more CPUs than the node has.
    for name, value in {"SLURM_JOB_ID": "999", "SLURM_CPUS_PER_TASK": "64", "SLURM_NTASKS": "64"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("SRUN_CPUS_PER_TASK", "64")
    text = "base: nir\nseeds: [0, 1]\nslurm: {partition: pad-test, gpus: 0, cpus: 1, parallel: 1}"
    cli(*arguments(tmp_path, nir_manifest, text), "trainer.max_steps=1")
    first, second = json.loads((tmp_path / "slurm/jobs.json").read_text())["jobs"].values()
    end, start = (
        subprocess.check_output(["squeue", "-h", "-tall", f"-o{field}", f"-j{job_id}"], text=True).strip()
        for field, job_id in (("%e", first), ("%S", second))
    )
    assert end <= start
