"""Checks that reject leaks and misread data."""
