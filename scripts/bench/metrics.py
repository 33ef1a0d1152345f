"""`pad metrics` on a million scores, against bob.pad.base."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from scripts.bench.timing import PAD, at_most, command, in_turns, versus

BOB = Path(__file__).parents[2] / ".venv-bob" / "bin" / "python"
BOB_RATES = Path(__file__).parents[1] / "bob_rates.py"
_READ = "import sys, pathlib, pad.cli, pad.runs.scores as s; [s.read_scores(pathlib.Path(f)) for f in sys.argv[1:]]"


def million_scores(folder: Path) -> Iterator[str]:
    rng, count, files = np.random.default_rng(0), 500_000, [folder / "val.csv", folder / "test.csv"]
    for file in files:
        kind = rng.integers(4, size=count)
        people = pd.Series(rng.integers(1000, size=count)).map(f"{file.stem}{{}}".format)
        columns = {
            "claimed_id": people,
            "test_label": people + pd.Series(range(count)).map("/{}.png".format),
            "is_bonafide": kind == 0,
        }
        types = np.array(["", "print", "replay", "mask"])[kind]
        pd.DataFrame(columns).assign(attack_type=types, score=rng.normal(-kind, 1)).to_csv(file, index=False)
    answers = {}
    ours, bob, reading = in_turns(
        lambda: answers.update(ours=json.loads(command(*PAD, "metrics", *files, "--json"))),
        lambda: answers.update(bob=json.loads(command(BOB, BOB_RATES, *files))),
        lambda: command(sys.executable, "-c", _READ, *files),
        rounds=3,
        warm_up=False,
    )
    np.testing.assert_allclose(answers["ours"]["test"]["hter"], answers["bob"]["eer"]["hter"], atol=1e-5)
    yield versus("thresholds and rates from the files, ours with intervals", ours, bob, 3)
    yield at_most("the command, over starting up and reading", ours / reading, 3, "x")
