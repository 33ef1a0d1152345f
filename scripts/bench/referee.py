"""A callback that judges our side of a race as the stock recipe is judged."""

import json
import time
from pathlib import Path

import torch
from lightning import Callback, Trainer

from pad.datamodules import Treatment
from pad.rates import Trials
from pad.tasks import LivenessTask


class CleanError(Callback):
    """After each validation, logs the clock and the EER of all validation images without noise.

    Our own validation is half noisy, and is timed. This extra pass is taken off the clock.
    """

    def __init__(self, log: str) -> None:
        self.log_file, self.history, self.spent = Path(log), [], 0.0

    def on_validation_end(self, trainer: Trainer, task: LivenessTask) -> None:
        start, data = time.time(), task.data
        rows = data.rows("val")
        batches = (data.batch(request, task.device) for request in data.requests(rows, Treatment()))
        scores = torch.cat([task.scorer.unguarded(batch.images) for batch in batches]).numpy()
        self.history.append((start - self.spent, Trials(scores, data.kinds[rows]).curve.eer))
        trainer.should_stop |= not self.history[-1][1]  # no later epoch could be better
        self.log_file.write_text(json.dumps(self.history))
        self.spent += time.time() - start
