"""Uncertainty of voxels, lesions and cases, computed from one ensemble member at a time."""
