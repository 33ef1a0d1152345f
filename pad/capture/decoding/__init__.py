"""Decoders for images and videos."""
