"""A sweep from its plan to its table."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from secrets import token_hex

from pad.report.render.text_table import percent
from pad.report.summary import sweep_summary
from pad.report.sweep import SweepReport
from pad.runs.directory import sole_use
from pad.tracking.runs import finish_on_exit, log_table, start_run
from pad.utils.console import progress, say
from pad.workflows.sweep.local import run_locally
from pad.workflows.sweep.plan import Job, write_plan
from pad.workflows.sweep.slurm import run_on_slurm
from pad.workflows.sweep.spec import SweepSpec


def execute(spec: SweepSpec, jobs: list[Job]) -> list[str]:
    """Run what has not finished, and print the summary if any run has a result. Returns a line for each failure."""
    with sole_use(spec.folder):
        write_plan(spec, jobs)
        distinct = {job.id: job for job in jobs}
        pending = [job for job in distinct.values() if not job.run.is_finished]
        say(f"{len(distinct)} runs in {spec.folder}: {len(distinct) - len(pending)} finished, {len(pending)} to go.")
        failures = list(_failures(spec, pending)) if pending else []
        if not any(job.run.is_finished for job in jobs):
            return failures
        report = SweepReport(spec.folder)
        report.write()
        _log_summary(spec, jobs, report)
    sweep_summary(report).show()
    return failures


def _failures(spec: SweepSpec, jobs: list[Job]) -> Iterator[str]:
    slurm = spec.options.slurm
    outcomes = run_on_slurm(jobs, slurm, spec.folder) if slurm.partition else run_locally(jobs, spec.options.sweep)
    with closing(outcomes):
        for count, (job, problem) in enumerate(progress(outcomes, spec.name, len(jobs)), start=1):
            outcome = "failed" if problem else f"validation ACER {percent(job.run.result['val_common']['acer'])}%"
            say(f"[{count}/{len(jobs)}] {job.variant.title}: {outcome}")
            if problem:
                yield f"{job.variant.title} ({job.id}) failed: {problem} See {job.log}."


def _log_summary(spec: SweepSpec, jobs: list[Job], report: SweepReport) -> None:
    options = replace(jobs[0].config.wandb, name=f"{spec.name} summary")
    run_id = token_hex(8)  # W&B never takes an id twice, even after its run is deleted
    private = {job.variant.arm for job in jobs if job.config.wandb.name is None}
    records = [
        record | {"arm": f"arm {index}"} if record["arm"] in private else record
        for index, record in enumerate(report.records(), start=1)
    ]
    run = start_run(spec.folder, run_id, **asdict(options), job_type="summary", config={"sweep": spec.name})
    with finish_on_exit(run):
        log_table(run, "ablation", records)
