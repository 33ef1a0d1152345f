"""Lightning's W&B logger, with pad's privacy."""

from collections.abc import Mapping
from pathlib import Path
from secrets import token_hex
from typing import Any

from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.utilities import rank_zero_only

from pad.tracking.runs import report_wandb_errors, start_run
from pad.utils.validation import validate_choice


class PrivateWandbLogger(WandbLogger):
    """A `WandbLogger` that sends no host name, user name, path, command line or git state.

    It never prompts for a key, and a failure of W&B is one message that does not end training.

    Args:
        save_dir: where W&B keeps its files.
        mode, project, entity, group, name: the `wandb.*` keys. `WANDB_MODE` can only restrict `mode`.
        run_id: of the W&B run to continue. If None, a new run starts.
        config: the run's config, in place of the hyperparameters of the task and the data module.
    """

    def __init__(
        self,
        save_dir: str | Path = ".",
        *,
        mode: str = "offline",
        project: str = "pad",
        entity: str | None = None,
        group: str | None = None,
        name: str | None = None,
        run_id: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        mode, run_id = validate_choice("wandb.mode", mode, ("offline", "online", "disabled")), run_id or token_hex(8)
        options = {"project": project, "entity": entity, "group": group, "job_type": "train", "config": config}
        self.run = None if rank_zero_only.rank else start_run(save_dir, run_id, mode, name, **options)  # type: ignore[attr-defined]
        self._has_config = config is not None
        super().__init__(save_dir=save_dir, project=project, id=run_id)

    @property
    def experiment(self) -> Any:
        return self.run or DummyLogger().experiment

    def log_hyperparams(self, params: Any) -> None:
        if self.run and not self._has_config:
            with report_wandb_errors():
                super().log_hyperparams(params)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Lightning counts epochs from 0, and all else of a run's from 1."""
        with report_wandb_errors():
            super().log_metrics({**metrics, "epoch": metrics["epoch"] + 1} if "epoch" in metrics else metrics, step)
