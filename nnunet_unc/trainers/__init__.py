"""nnU-Net trainers: one class that follows the settings, and the presets in `presets`."""
