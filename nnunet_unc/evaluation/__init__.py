"""Runs scored against reference masks, case by case and as a cohort."""
