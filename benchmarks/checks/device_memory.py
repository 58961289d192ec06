"""A command's peak memory on the GPU. Nothing heavy is imported here, so that the command starts as it always does."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from checks.step import emit


def run_script(path: Path, arguments: Sequence[str]) -> None:
    """Run an installed command in this process, and emit its peak memory on the GPU, which only it can know."""
    sys.argv = [str(path), *arguments]
    sys.path.remove("")  # benchmarks/, whose modules have names that could hide others
    try:
        runpy.run_path(str(path), run_name="__main__")
    finally:
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            emit(allocated=torch.cuda.max_memory_allocated(), reserved=torch.cuda.max_memory_reserved())
