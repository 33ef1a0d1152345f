"""The ISO/IEC 30107-3 error rates as torchmetrics."""

from pad.metrics.error_rates import ACER, APCER, BPCER, HTER, NPCER
from pad.metrics.sheet import ScoreSheet

__all__ = ["ACER", "APCER", "BPCER", "HTER", "NPCER", "ScoreSheet"]
