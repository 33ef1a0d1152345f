"""Running jobs as a Slurm job array. A run is judged by its `result.json` and the queue, never by sacct."""

import getpass
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import submitit

from pad.config import to_yaml
from pad.errors import PadError
from pad.tracking.runs import apply_environment_mode
from pad.utils.console import say
from pad.utils.files import FORMAT, read_json, to_json, write_whole
from pad.workflows.sweep.plan import Job
from pad.workflows.sweep.spec import SlurmSettings

_POLL_SECONDS = 5
_MAX_ARRAY = 1000  # Slurm's usual MaxArraySize
_MAX_TIMEOUTS = 100
# Variables that describe a job's allocation or a process's rank in it.
_JOB_PREFIXES = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_", "PMI_", "PMIX_")
_JOB_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "TORCHELASTIC_RUN_ID"),
    *("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
)
# Configuration of Slurm's commands. `submitit.helpers.clean_env` would remove it, and all `SBATCH_*` defaults too.
_CONFIGURATION_VARIABLES = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK_SOCKET"),
    *("SLURM_DEBUG_FLAGS", "SLURM_EXIT_ERROR", "SLURM_TIME_FORMAT"),
)


class TrainCommand:
    """`pad train` in a process of its own, which DDP can start again for its other ranks."""

    def __call__(self, config: Path, log: Path) -> None:
        with log.open("a") as output:
            command = [sys.executable, "-m", "pad", "train", str(config)]
            self.process = subprocess.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, preexec_fn=_ignore_warning
            )
        if status := self.process.wait():
            raise PadError(f"pad train ended with exit status {status}; see {log}")

    def checkpoint(self, config: Path, log: Path) -> submitit.helpers.DelayedSubmission:
        """Submitit calls this before the time limit or a pre-emption, and then requeues the job."""
        self.process.terminate()
        with suppress(ChildProcessError):  # `wait` would block on the lock that the interrupted call holds
            os.waitpid(self.process.pid, 0)
        return submitit.helpers.DelayedSubmission(TrainCommand(), config, log)


def _ignore_warning() -> None:
    """Slurm's warning reaches every process of a job, and would end training before it could save."""
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def run_on_slurm(jobs: Sequence[Job], options: SlurmSettings, folder: Path) -> Generator[tuple[Job, str | None]]:
    """Each job as it ends, with what went wrong if anything did. Jobs still in the queue are not sent again."""
    if not shutil.which("sbatch"):
        raise PadError("slurm.partition is set, but there is no sbatch here. Run on a login node, or unset it.")
    ledger = folder / "slurm" / "jobs.json"
    submitted: dict[str, str] = read_json(ledger)["jobs"] if ledger.exists() else {}
    if (queue := _queue()) is None:
        raise PadError("squeue does not answer, so nothing was submitted. Try again when Slurm is back.")
    unsent = [job for job in jobs if submitted.get(job.id) not in queue and not job.run.is_finished]
    # Slurm limits concurrency per array, so each array waits for the sweep's earlier ones.
    queued_ids = queue.intersection(submitted.values())
    for start in range(0, len(unsent), _MAX_ARRAY):
        new_ids = _submit(unsent[start : start + _MAX_ARRAY], options, folder, queued_ids)
        submitted |= new_ids
        queued_ids.update(new_ids.values())
        write_whole(ledger, to_json({"format": FORMAT, "jobs": submitted}))
    say(f"Sent {len(unsent)} runs to Slurm. They go on if you stop this command; repeat it to follow them.")

    waiting, absent = list(jobs), set[str]()
    while waiting:
        time.sleep(_POLL_SECONDS)
        queue = _queue()
        # A job is gone only if two looks miss it: a shared file system can show its result late.
        were_absent = absent
        absent = {job.id for job in waiting if queue is not None and submitted.get(job.id) not in queue}
        for job in list(waiting):
            if job.run.is_finished or job.id in absent & were_absent:
                waiting.remove(job)
                yield (job, None if job.run.is_finished else f"Slurm job {submitted[job.id]} ended without a result")


def _submit(jobs: Sequence[Job], options: SlurmSettings, folder: Path, queued_ids: set[str]) -> dict[str, str]:
    """Submit one array, which starts after the arrays of the Slurm jobs `queued_ids` have ended."""
    array_ids = sorted({job_id.partition("_")[0] for job_id in queued_ids})
    configs = [folder / "slurm" / f"{job.id}.yaml" for job in jobs]
    for job, path in zip(jobs, configs, strict=True):
        # A site can configure Slurm not to export the environment to jobs.
        wandb = replace(job.config.wandb, mode=apply_environment_mode(job.config.wandb.mode))
        write_whole(path, to_yaml(replace(job.config, wandb=wandb)))
        job.log.parent.mkdir(exist_ok=True)
    parameters: dict[str, Any] = {
        "job_name": "pad",
        "partition": options.partition,
        "time": options.minutes,
        "cpus_per_task": options.cpus,
        "gpus_per_node": options.gpus,
        "mem": options.memory_gb and f"{options.memory_gb}G",
        "account": options.account,
        "qos": options.qos,
        "array_parallelism": options.parallel,
        "dependency": array_ids and ":".join(["afterany", *array_ids]),
        "signal_delay_s": min(90, 20 * options.minutes),
        "additional_parameters": {"requeue": True},
    }
    executor = submitit.SlurmExecutor(folder / "slurm", max_num_timeout=_MAX_TIMEOUTS)
    executor.update_parameters(**{name: value for name, value in parameters.items() if value})
    try:
        with hide_job_variables():
            sent = executor.map_array(TrainCommand(), configs, [job.log for job in jobs])
    except submitit.core.utils.FailedJobError as error:
        raise PadError(f"Slurm refused the jobs: {str(error).strip()} Check the slurm.* settings.") from error
    return {job.id: own.job_id for job, own in zip(jobs, sent, strict=True)}


def _queue() -> set[str] | None:
    """The ids of this user's jobs, or None while the controller does not answer."""
    command = ["squeue", "--all", "--noheader", "--array", "--format=%i", f"--user={getpass.getuser()}"]
    # A job in a hidden partition, or one that the user's own filters hide, would seem to have ended.
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    answer = subprocess.run(command, capture_output=True, text=True, check=False, env=unfiltered)
    return None if answer.returncode else set(answer.stdout.split())


@contextmanager
def hide_job_variables() -> Iterator[None]:
    """Inside a Slurm job, remove its variables from `os.environ`. Outside one, they are all the user's settings."""
    names = [name for name in os.environ if name.startswith(_JOB_PREFIXES) or name in _JOB_VARIABLES]
    is_in_job = "SLURM_JOB_ID" in os.environ
    hidden = {name: os.environ.pop(name) for name in names if is_in_job and name not in _CONFIGURATION_VARIABLES}
    try:
        yield
    finally:
        os.environ.update(hidden)
