"""The command that runs the GPU tests and benchmarks, with stand-ins for its parts."""

import json
import sys

import pytest
from filelock import FileLock

from scripts.bench import gpu

PARTS = """
import json, subprocess, sys, time
name, folder, _ = sys.argv[1:]
figures = {"eager": {"eager.epoch": 2, "eager.step": 6}, "stock": {"stock.epoch": 9}, "bare": {"bare.eager": 5}}
with open(f"{folder}/{name}.jsonl", "a") as file:
    for figure, value in figures.get(name, {}).items():
        print(json.dumps(["figures", figure, {"value": value, "unit": "s"}]), file=file)
    file.write('["figures", "cut off')
if name == "compiled":
    raise RuntimeError("out of memory")
if name == "stock":
    import fcntl, os
    fcntl.flock(lock := open(os.environ["LOCK"], "w"), fcntl.LOCK_EX)
    os.fork()  # a worker, which holds the lock too
    time.sleep(600)
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    (tmp_path / "parts.py").write_text(PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("LOCK", str(tmp_path / "lock"))
    monkeypatch.setattr(gpu, "_PARTS_MODULE", "parts")
    monkeypatch.setattr(gpu, "STAGES", [{"eager": 60, "compiled": 60}, {"stock": 2}, {"bare": 60}])
    monkeypatch.setattr(gpu.signal, "signal", lambda *_: None)

    def run(*options, status):
        monkeypatch.setattr(sys, "argv", ["gpu", "-o", str(tmp_path / "gpu.json"), *options])
        with pytest.raises(SystemExit) as end:
            gpu.main()
        assert end.value.code == status
        return json.loads((tmp_path / "gpu.json").read_text())

    return run


def test_a_part_that_fails_or_overruns_is_recorded_and_the_rest_goes_on(check, tmp_path):
    report = check(status=1)
    outcomes = {name: part["outcome"] for name, part in report["parts"].items()}
    assert outcomes == {"eager": "finished", "compiled": "failed", "stock": "overran", "bare": "finished"}
    assert "out of memory" in report["parts"]["compiled"]["output"]
    verdicts = [(target["value"], target["is_met"]) for target in report["targets"][:3]]
    assert verdicts == [(4.5, True), (None, None), (1.2, False)]
    with FileLock(tmp_path / "lock", timeout=10):
        pass


def test_a_rehearsal_says_so_and_meets_no_target(check):
    report = check("--rehearse", "--only", "eager", "bare", status=0)
    assert (report["rehearsal"], report["targets"][2]["value"], report["targets"][2]["is_met"]) == (True, 1.2, None)


def test_no_part_starts_once_the_time_is_up(check, monkeypatch):
    monkeypatch.setattr(gpu, "TIME_LIMIT", 0)
    assert {part["outcome"] for part in check(status=1)["parts"].values()} == {"not started"}
