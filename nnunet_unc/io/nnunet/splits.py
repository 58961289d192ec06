"""Which cases each fold of a stock model was trained on. Stock checkpoints do not record that."""

import os
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import wrap_read_errors
from nnunet_unc.io.files import read_json
from nnunet_unc.io.nnunet.dataset import Dataset

_REMEDY = "Use the splits_final.json from nnUNet_preprocessed, which lists each fold's train and val cases."


@dataclass(frozen=True)
class Split:
    """The names of the cases that one fold was trained on, and of those that it was validated on."""

    training: frozenset[str]
    validation: frozenset[str]


def read_splits(path: Path) -> list[Split]:
    """Read a splits_final.json. Item N of the result is the split of fold N."""
    with wrap_read_errors(path, _REMEDY):
        return [
            Split(frozenset(map(str, split["train"])), frozenset(map(str, split["val"])))
            for split in read_json(path, _REMEDY)
        ]


def find_splits(dataset: Dataset) -> list[Split] | None:
    """Read the splits of the dataset that the plans name, from nnUNet_preprocessed or else from nnUNet_raw.

    Returns None if the plans name no dataset, or neither folder has a splits_final.json for it.
    """
    name = (dataset.plans or {}).get("dataset_name")
    for variable in ("nnUNet_preprocessed", "nnUNet_raw"):
        root = os.environ.get(variable)
        if name and root and (path := Path(root, name, "splits_final.json")).is_file():
            return read_splits(path)
    return None
