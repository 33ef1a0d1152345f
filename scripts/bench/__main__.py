import argparse
import os
import tempfile
from pathlib import Path

from pad.utils.hardware import usable_cores
from scripts.bench.timing import isolated, print_lines

BENCHMARKS = {
    "five-folds": "folds.five_against_stock",
    "many-runs": "folds.many_against_one",
    "race": "race.simulated",
    "race-nuaa": "race.nuaa",
    "noise": "noise.cpu",
    "epoch": "training.cpu_epoch",
    "epoch-5mp": "training.cpu_epoch_large_frames",
    "scale": "scale.many_frames",
    "sizes": "sizes.three_sizes",
    "commands": "sizes.commands",
    "videos": "videos.against_plain_loop",
    "video-memory": "videos.memory",
    "features": "mwir.features",
    "registration": "mwir.preprocessing",
    "metrics": "metrics.million_scores",
    "sweep": "sweep.against_shell_loop",
    "onnx": "deployment.exported",
    "predict": "deployment.folder",
    "cold-start": "deployment.cold_start",
    "startup": "scale.startup",
    "launches": "noise.launches",
    "gpu": "gpu.everything",
    "gpu-logic": "gpu.logic_on_cpu",
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Time pad and its peers on the same work.")
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}")
    names = parser.parse_args().names or [name for name in BENCHMARKS if name != "gpu-logic"]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks: {', '.join(unknown)}")
    print(f"{len(usable_cores())} cores. The data is simulated, unless a line names it.", flush=True)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["XDG_CACHE_HOME"] = folder
            isolated(print_lines, name, BENCHMARKS[name], Path(folder))


if __name__ == "__main__":
    os.environ.setdefault("TORCH_HOME", str(Path.home() / ".cache" / "torch"))  # YuNet's weights stay found
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))  # and so do the backbones'
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    main()
