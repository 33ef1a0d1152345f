"""Lightning callbacks: those that every task brings along, and those that `pad train` adds."""

from pad.callbacks.charts import WandbCharts
from pad.callbacks.checkpointing import BestEpoch, KeepResumable, WholeCheckpoints
from pad.callbacks.compiling import CompileNetwork
from pad.callbacks.history import History
from pad.callbacks.overflow import KeepStatisticsFinite
from pad.callbacks.progress import EpochBar

__all__ = [
    "BestEpoch",
    "CompileNetwork",
    "EpochBar",
    "History",
    "KeepResumable",
    "KeepStatisticsFinite",
    "WandbCharts",
    "WholeCheckpoints",
]
