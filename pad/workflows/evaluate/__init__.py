"""Scoring a trained model under each noise, or on other data."""
