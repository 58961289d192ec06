"""Keeping the names of cases and the paths of the machine out of checkpoints, which users publish."""

import copy
import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from nnunet_unc.errors import UserError, wrap_read_errors
from nnunet_unc.io.files import StrPath, listing
from nnunet_unc.io.nnunet.folders import resolve_configuration
from nnunet_unc.models.checkpoints import REMEDY, load_checkpoint
from nnunet_unc.models.folders import locate_models
from nnunet_unc.models.record import RECORD_FORMAT, CaseListSummary, TrainingRecord
from nnunet_unc.models.training_cases import FoldCases, named_cases, read_cases, write_cases
from nnunet_unc.settings import KEY
from nnunet_unc.trainers.folder import save_checkpoint

# Users and their tools add keys of their own to dataset.json and the plans, so only known keys are kept.
_ARGUMENT_KEYS = ("configuration", "fold", "device")
_DATASET_KEYS = (
    "channel_names",
    "modality",
    "labels",
    "regions_class_order",
    "numTraining",
    "file_ending",
    "overwrite_image_reader_writer",
)
_PLANS_KEYS = (
    "dataset_name",
    "plans_name",
    "original_median_spacing_after_transp",
    "original_median_shape_after_transp",
    "image_reader_writer",
    "transpose_forward",
    "transpose_backward",
    "experiment_planner_used",
    "label_manager",
    "foreground_intensity_properties_per_channel",
)
_CONFIGURATION_KEYS = (
    "data_identifier",
    "preprocessor_name",
    "batch_size",
    "batch_dice",
    "patch_size",
    "median_image_size_in_voxels",
    "spacing",
    "normalization_schemes",
    "use_mask_for_norm",
    "resampling_fn_data",
    "resampling_fn_data_kwargs",
    "resampling_fn_seg",
    "resampling_fn_seg_kwargs",
    "resampling_fn_probabilities",
    "resampling_fn_probabilities_kwargs",
    "architecture",
    "previous_stage",
    "next_stage",
    KEY,
)


def publishable(content: Mapping[str, Any], record: TrainingRecord, cases: FoldCases) -> dict[str, Any]:
    """Return a checkpoint in the current format, which holds no case name and no path.

    Args:
        content: The checkpoint as nnU-Net saves it, or as an earlier release did.
        record: Its record.
        cases: The cases of its run. The checkpoint gets only their summaries.
    """
    changes = {
        "format": RECORD_FORMAT,
        "training": CaseListSummary.of(cases.training, record.run_id) if cases.complete else None,
        "held_out": CaseListSummary.of(cases.held_out, record.run_id) if cases.complete else None,
    }
    return {
        **content,
        "init_args": _publishable_arguments(content["init_args"]),
        KEY: record.model_copy(update=changes).model_dump(mode="json"),
    }


def _publishable_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Reduce the trainer's arguments to what describes the model. nnU-Net reads back only the configuration's name."""
    name = arguments["configuration"]
    plans = arguments["plans"]
    resolved = resolve_configuration(plans, name, Path(f"{plans['plans_name']}.json"))
    # A custom architecture may take the path of its pretrained weights, and data_identifier may be a path.
    configuration = {key: value for key, value in _only(resolved, _CONFIGURATION_KEYS).items() if not _has_path(value)}
    return {
        **_only(arguments, _ARGUMENT_KEYS),
        "plans": {**_only(plans, _PLANS_KEYS), "configurations": {name: configuration}},
        "dataset_json": _only(arguments["dataset_json"], _DATASET_KEYS),
    }


def _only(content: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in content.items() if key in keys}


def _has_path(value: object) -> bool:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return "/" in text or "\\" in text


def upgrade_run(fold: Path, run_id: str) -> list[Path]:
    """Rewrite the checkpoints of a run that name its cases in the current format, and return them."""
    upgraded = []
    for path in _checkpoint_files(fold):
        try:
            record = _record_in(path)
        except UserError:
            continue  # it is not this run's
        if record and record.run_id == run_id and record.names_cases:
            content = copy.deepcopy(load_checkpoint(path))  # Windows cannot replace a file that is still mapped
            save_checkpoint(publishable(content, record, named_cases(record)), path)
            upgraded.append(path)
    return upgraded


def _checkpoint_files(fold: Path) -> list[Path]:
    return [path for path in listing(fold) if path.suffix == ".pth"]


def _record_in(path: Path) -> TrainingRecord | None:
    with wrap_read_errors(path, REMEDY):
        content = load_checkpoint(path)
        return TrainingRecord.read(content[KEY], path) if KEY in content else None


def remove_case_names(model: StrPath) -> list[Path]:
    """Rewrite a model's checkpoints of formats 1 and 2, and move the names of their cases to training_cases.json.

    The checksums of these files change, so results and calibrations that were made before no longer belong to the
    model. Stock checkpoints, and those in a fold's subfolders, are left alone.

    Args:
        model: The folder of a model, or of one of its folds.

    Returns:
        The checkpoints that were rewritten.
    """
    (located,) = locate_models([model], None)
    folds = located.fold_folders() if located.folds else sorted(located.path.glob("fold_*/"))
    return [path for fold in folds for path in _remove_case_names_of_fold(fold)]


def _remove_case_names_of_fold(fold: Path) -> list[Path]:
    records = [record for path in _checkpoint_files(fold) if (record := _record_in(path))]
    outdated = [record for record in records if record.names_cases]
    if not outdated:
        return []
    if len({record.run_id for record in records}) > 1:
        raise UserError(f"{fold} holds checkpoints of different training runs. Move all but one run's out of it.")
    latest = max(outdated, key=lambda record: len(named_cases(record).training))
    if read_cases(fold, latest) is None:
        write_cases(fold, latest.run_id, named_cases(latest))
    return upgrade_run(fold, latest.run_id)
