"""Whether a scan is like those that a model knows: plausibility checks, image features and the shift alarm."""
