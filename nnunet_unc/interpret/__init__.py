"""Lesion features, and the regression of uncertainty on them (Molchanova et al. 2024)."""
