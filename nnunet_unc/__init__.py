"""Uncertainty and calibration for nnU-Net.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that commands start at once.
"""

import lazy_loader

__version__ = "0.5.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
