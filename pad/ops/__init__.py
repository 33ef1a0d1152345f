"""Tensor operations and device selection, which know nothing of faces."""
