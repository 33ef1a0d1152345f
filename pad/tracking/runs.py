"""Starting and finishing W&B runs, which get no faces, participant ids, paths, host names or command lines."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pad.utils.console import say

_TIMEOUTS = {"init_timeout": 30, "finish_timeout": 120}  # seconds
_PRIVATE: dict[str, Any] = {
    **dict.fromkeys(("host", "username"), "anonymous"),
    **dict.fromkeys(("program", "program_relpath", "program_abspath"), "pad"),
    "console": "off",
    "save_code": False,
    "disable_code": True,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_disable_machine_info": True,
    "x_save_requirements": False,
}


def restrict_mode(mode: str, external_mode: str | None) -> str:
    """The more restrictive of the two. An unknown `external_mode` counts as offline."""
    external_mode = (external_mode or "online").strip().lower()
    if "disabled" in (mode, external_mode):
        return "disabled"
    return mode if external_mode in ("online", "run", "shared") else "offline"


def apply_environment_mode(mode: str) -> str:
    return restrict_mode(mode, os.environ.get("WANDB_MODE"))


@contextmanager
def report_wandb_errors() -> Iterator[None]:
    """Turn a failure of W&B into one message, after which the run goes on."""
    try:
        yield
    except Exception as error:
        say(f"W&B failed ({type(error).__name__}: {error}). The run's own files have everything.")


def start_run(directory: str | Path, run_id: str, mode: str, name: str | None = None, **options: Any) -> Any:
    """The W&B run, which an existing `run_id` continues, or None if W&B is disabled or fails.

    `options` are for `wandb.init`. `WANDB_MODE` and `wandb offline` can restrict `mode`, and never widen it.
    """
    if (mode := apply_environment_mode(mode)) == "disabled":  # the argument of `wandb.init` overrides the variable
        return None
    os.environ["WANDB_ERROR_REPORTING"] = "false"  # crash reports would leave the machine even offline
    os.environ.setdefault("WANDB_SILENT", "true")
    with report_wandb_errors():
        import wandb  # it takes a second, and reads those variables

        if mode == "online":
            mode = restrict_mode(mode, wandb.setup().settings.mode)
        if mode == "online" and not _log_in(wandb.login):
            say("W&B has no API key, so this run is logged offline. Run `wandb login`, then `wandb sync` it.")
            mode = "offline"
        run = wandb.init(
            dir=directory,
            id=run_id,
            name=name or run_id,
            mode=mode,  # type: ignore[arg-type]
            resume="allow",
            reinit="create_new",  # a sweep's worker has many runs
            settings=wandb.Settings(silent=True, **_TIMEOUTS, **_PRIVATE),  # type: ignore[arg-type]
            **options,
        )
        # Offline, a resumed run counts W&B's steps from 0 again, so curves go by the trainer's.
        run.define_metric("train/*", step_metric="trainer/global_step")
        for pattern in ("val/*", "head/*"):
            run.define_metric(pattern, step_metric="epoch")
        return run
    return None


@contextmanager
def finish_on_exit(run: Any) -> Iterator[Any]:
    """Finish a result of `start_run`, which counts as failed if the block raises."""
    exit_code = 1
    try:
        yield run
        exit_code = 0
    finally:
        if run:
            with report_wandb_errors():
                run.finish(exit_code=exit_code)


def log_table(run: Any, name: str, records: Sequence[Mapping[str, Any]]) -> None:
    if run and records:
        with report_wandb_errors():
            import wandb

            rows = [list(record.values()) for record in records]
            run.log({name: wandb.Table(list(records[0]), rows, allow_mixed_types=True)})


def _log_in(login: Callable[..., bool]) -> bool:
    with report_wandb_errors():
        return login(prompt=False, verify=False)
    return False
