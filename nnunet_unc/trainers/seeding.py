"""Batches that depend on a seed alone: not on the number of workers, their timing, or a stop and `--c`.

nnU-Net's own workers seed themselves at random and deliver in whatever order they finish.
"""

import os
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset


def derive_seed(*keys: int) -> int:
    """Return a 32-bit seed that is independent of those for any other keys."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


@contextmanager
def without_workers() -> Iterator[None]:
    """Have nnU-Net build its data loaders and start no workers for them."""
    before = os.environ.get("nnUNet_n_proc_DA")
    os.environ["nnUNet_n_proc_DA"] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ["nnUNet_n_proc_DA"]
        else:
            os.environ["nnUNet_n_proc_DA"] = before


class _Batches(Dataset[dict[str, Any]]):
    """The batches of one of nnU-Net's data loaders by their number, each drawn under a seed of its own."""

    def __init__(self, loader: Any, keys: Sequence[int]) -> None:
        self._loader = loader
        self._keys = keys

    def __getitem__(self, index: int) -> dict[str, Any]:
        seed = derive_seed(*self._keys, index)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002 (nnU-Net draws from the global generator)
        with torch.random.fork_rng(devices=[]):  # without workers, dropout draws from the same generator
            torch.default_generator.manual_seed(seed)
            return dict(self._loader.generate_train_batch())


def _unchanged(batch: Any) -> Any:
    return batch


def seeded_batches(loader: Any, keys: Sequence[int], numbers: range, workers: int, *, pin: bool) -> Iterator[Any]:
    """Return an iterator over reproducible batches.

    Args:
        loader: One of nnU-Net's data loaders.
        keys: With a batch's number, they give its seed.
        numbers: The numbers of the batches, counted from the start of the training.
        workers: The number of processes that draw and augment batches. With 0, this one does.
        pin: Whether batches go to pinned memory, for CUDA.
    """
    return iter(
        DataLoader(
            _Batches(loader, keys),
            batch_size=None,
            sampler=numbers,
            num_workers=workers,
            pin_memory=pin,
            collate_fn=_unchanged,
        )
    )
