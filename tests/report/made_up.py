"""Runs with no model, from score files in which a test decides what is wrong."""

import numpy as np
import pandas as pd

from pad.config.run import Run
from pad.runs.results import assess


def sound(people=20, seed=0):
    """A good model, with no shortcut and no weak spot. Even rows are bona fide."""
    random, rows = np.random.default_rng(seed), np.arange(30 * people)
    truth = rows % 2 == 0
    table = pd.DataFrame({"claimed_id": [f"p{seed}-{row // 30}" for row in rows], "is_bonafide": truth})
    table = table.assign(test_label=[f"{seed}-{row}" for row in rows], attack_type=np.where(truth, "", "print"))
    columns = ("score", "brightness", "sharpness", "face_size", "brightness_score", "border_score")
    table = table.assign(**{name: random.normal(size=len(rows)) for name in columns})
    return table.assign(score=table["score"] + np.where(truth, 2, -2))


def stored(folder, table, threshold=0.0, **more):
    run, scores = (
        Run(folder),
        table.filter(["claimed_id", "test_label", "is_bonafide", "attack_type", "score", "video"]),
    )
    blocks = dict.fromkeys(("val", "val_common", "test"), scores)
    blocks["test_noisy"] = scores.assign(score=table.get("noisy", table["score"]))
    for block, own in blocks.items():
        run.write_scores(block, own)
    run.write_table("audit", table.filter(regex="label|ness|size|_score"))
    facts = {"caveats": [], "splits": {"train": {"bona_fide": 1, "attack": 1}}, "criterion": "eer"}
    run.write("result", assess(blocks, f"fixed={threshold}") | facts | more)
    return run
