"""Ensemble members, running moments, and in `network` the tiled forward pass, which alone needs torch."""
