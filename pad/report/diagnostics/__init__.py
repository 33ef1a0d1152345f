"""Analyses of why a model fails."""
