"""The colour maps that all pages share. Both are ordered by lightness."""

PROBABILITY_COLOURS = "viridis"
UNCERTAINTY_COLOURS = "inferno"
