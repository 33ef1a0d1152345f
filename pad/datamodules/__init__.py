"""From a manifest to batches on the device, scaled to [0, 1] and with their noise."""

from pad.datamodules.cameras import MWIRDataModule, NIRDataModule
from pad.datamodules.captures import CaptureDataModule
from pad.datamodules.loaders import Batch
from pad.modalities import Treatment

__all__ = ["Batch", "CaptureDataModule", "MWIRDataModule", "NIRDataModule", "Treatment"]
