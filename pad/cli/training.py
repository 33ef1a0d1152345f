"""Commands that configure and train models."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, echo

import pad
from pad.cli.arguments import ConfigName, Overrides, TrainedRun, TrustCode

if TYPE_CHECKING:
    from pad.config.run import Run

NewRun = Annotated[Path, Option("--output", "-o", metavar="DIR", help="The folder of the new run.")]


def config(name: Annotated[str | None, Argument(metavar="[NAME]")] = None, overrides: Overrides = None) -> None:
    """List the recipes and sweeps, or print one with every setting."""
    from pad.config.loading import RECIPES, SWEEPS, load_config, recipe_names, to_yaml

    if name is None:
        for prefix, folder in (("", RECIPES), ("sweeps/", SWEEPS)):
            for recipe in recipe_names(folder):
                summary = (folder / f"{recipe}.yaml").read_text().partition("\n")[0].lstrip("# ")
                print(f"{prefix + recipe:22} {summary}")
    elif name.removeprefix("sweeps/") in recipe_names(SWEEPS) and name not in recipe_names():
        print((SWEEPS / f"{name.removeprefix('sweeps/')}.yaml").read_text(), end="")
    else:
        # Printing imports nothing, so it needs no trust.
        print(to_yaml(load_config(name, overrides or (), trust_code=True)), end="")


def train(config: ConfigName, overrides: Overrides = None, trust_code: TrustCode = False) -> None:
    """Train one model and measure it on people it never saw. Repeat the command to resume."""
    from pad.config import load_config

    settings = load_config(config, overrides or (), trust_code)
    settings.require_manifest()
    from pad.train import train
    from pad.train.trainer import is_first_rank

    run = train(settings)
    if is_first_rank(settings.trainer):
        _show_run(run)


def sweep(
    name: Annotated[str, Argument(metavar="SWEEP", help="A name that `pad config` lists, or a YAML file.")],
    overrides: Overrides = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the runs, and start none.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Train many runs, here or on Slurm, and make their table. Repeat the command to resume."""
    from pad.workflows.sweep.spec import read_spec

    spec = read_spec(name.removeprefix("sweeps/") if not Path(name).is_file() else name, overrides or (), trust_code)
    from pad.workflows.sweep.plan import plan_jobs, show_plan

    jobs = plan_jobs(spec)
    if dry_run:
        show_plan(spec, jobs)
        return
    from pad.workflows.sweep.execute import execute

    if failures := execute(spec, jobs):
        echo("\n".join([*failures, f"{len(failures)} runs failed. The same command tries them again."]), err=True)
        raise Exit(1)


def finalize(
    sweep: Annotated[Path, Argument(metavar="SWEEP", help="The folder of a finished sweep over folds.")],
    output: NewRun,
    overrides: Overrides = None,
    arm: Annotated[str | None, Option(help="The arm to ship; the best in validation if it is left out.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Train the model to ship on everybody's data. The sweep's rates are its estimate."""
    _show_run(pad.finalize(sweep, output, *overrides or (), arm=arm, trust_code=trust_code))


def calibrate(
    run: TrainedRun,
    output: NewRun,
    overrides: Overrides = None,
    adapt: Annotated[
        bool, Option("--adapt/--no-adapt", help="Given both classes, adapt the head of a frozen backbone too.")
    ] = True,
    trust_code: TrustCode = False,
) -> None:
    """Write a new run with the threshold for another camera, from a few of its frames in data.manifest=FILE."""
    _show_run(pad.calibrate(run, output, *overrides or (), adapt=adapt, trust_code=trust_code))


def _show_run(run: "Run") -> None:
    from pad.report.summary import run_summary

    run_summary(run).show()
