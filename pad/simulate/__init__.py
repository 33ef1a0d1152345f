"""Synthetic captures, so that everything can be tried without private data. They reproduce no paper."""

from pad.simulate.writing import simulate

__all__ = ["simulate"]
