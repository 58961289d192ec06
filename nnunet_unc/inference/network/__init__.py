"""Members that are checkpoints: finding, building, tuning and running their networks."""
