"""Lightning's progress bar, fitted in with our messages."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar


class EpochBar(RichProgressBar):
    """It draws on standard error, leaves nothing behind, and counts epochs from 1 as our messages do."""

    def __init__(self) -> None:
        super().__init__(console_kwargs={"stderr": True})

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """The line of each epoch has the others, with which the bar would take several lines."""
        return {name: value for name, value in super().get_metrics(trainer, pl_module).items() if name == "train/loss"}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_validation_end(trainer, pl_module)
        if self.progress:
            self.progress.refresh()  # or it might lose validation's line while a message is printed, and erase that

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self.progress:
            self.progress.live.transient = True
        super().teardown(trainer, pl_module, stage)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_epoch_start(trainer, pl_module)
        if self.progress and self.train_progress_bar_id is not None:
            description = f"Epoch {trainer.current_epoch + 1} of {trainer.max_epochs}"
            self.progress.update(self.train_progress_bar_id, description=description, refresh=True)
