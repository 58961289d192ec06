"""The steps of device_check.py. Each is a process of its own, and only those processes import torch."""
