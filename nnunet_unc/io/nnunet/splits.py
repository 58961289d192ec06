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


def find_splits(dataset: Dataset, folder: Path) -> list[Split] | None:
    """Read the splits_final.json of a model, or return None if there is none.

    It is looked for in the `folder` that `dataset` was read from, and then under the dataset's name in
    nnUNet_preprocessed and in nnUNet_raw.
    """
    name = (dataset.plans or {}).get("dataset_name")
    roots = [os.environ.get(variable) for variable in ("nnUNet_preprocessed", "nnUNet_raw")]
    for candidate in [folder, *(Path(root, name) for root in roots if root and name)]:
        if (path := candidate / "splits_final.json").is_file():
            return read_splits(path)
    return None
