"""What a reader brings back to a result: decisions from the review page, and masks that were edited in 3D Slicer."""
