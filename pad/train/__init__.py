"""One run, from config to `result.json`."""

from pad.train.run import train

__all__ = ["train"]
