"""The phantom cohort and the guided run."""
