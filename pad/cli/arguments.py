"""Arguments that several modules of commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A recipe that `pad config` lists, or a YAML file.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Settings; the later one wins.")]
TrainedRun = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or a checkpoint from your own Trainer.")]
AsJson = Annotated[bool, Option("--json", help="Print only JSON.")]
TrustCode = Annotated[
    bool, Option("--trust-code", help="Import the network or modality that a run names. That runs its code.")
]
