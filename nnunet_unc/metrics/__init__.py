"""Measures that compare a prediction with a reference, and intervals over patients."""
