"""The LightningModules: one for each way of fitting a model."""

from pad.tasks.base import BaseTask
from pad.tasks.closed_form import ClosedFormTask, SVMTask
from pad.tasks.linear_probe import LinearProbeTask
from pad.tasks.liveness import LivenessTask

__all__ = ["BaseTask", "ClosedFormTask", "LinearProbeTask", "LivenessTask", "SVMTask"]
