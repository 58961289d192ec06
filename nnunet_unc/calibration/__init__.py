"""Whether predicted probabilities match observed frequencies."""
