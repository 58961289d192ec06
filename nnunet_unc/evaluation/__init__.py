"""Predictions against reference masks."""
