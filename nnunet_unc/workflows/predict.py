"""Predict a folder of images."""

from collections.abc import Sequence
from functools import partial

from nnunet_unc.errors import UserError
from nnunet_unc.inference.device import choose_device
from nnunet_unc.inference.ensemble import Ensemble
from nnunet_unc.inference.source import ImageFolder, NetworkSource
from nnunet_unc.io.files import StrPath
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.run import write_result
from nnunet_unc.pipeline.schedules import Overlapped
from nnunet_unc.runtime.parallel import Progress, no_progress, shared
from nnunet_unc.runtime.runner import CaseRunner


def predict(
    ensemble: Ensemble,
    images: StrPath,
    output: StrPath,
    *,
    maps: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    lesions: LesionOptions | None = None,
    calibration: StrPath | None = None,
    mask: StrPath | None = None,
    previous_stage: StrPath | None = None,
    out_of_fold: bool = False,
    splits: StrPath | None = None,
    save_probabilities: bool = False,
    overwrite: bool = False,
    num_parts: int = 1,
    part_id: int = 0,
    read_workers: int = 3,
    write_workers: int = 3,
    more_devices: Sequence[str] = (),
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Write the result folder for the images in a folder, and return the cases that were predicted now.

    A rerun finishes what is missing and repairs what is damaged, and keeps any mask that was edited. If some cases
    fail, the others are finished and `CasesFailedError` is raised.

    Args:
        ensemble: the members that predict.
        images: a folder of files named CASE_0000 and so on, as for nnU-Net.
        output: the result folder.
        maps: the kinds of map to write; by default all.
        labels: the labels that get maps and tables; by default all.
        lesions: how lesions are cut from the probabilities.
        calibration: a file that `calibrate` wrote.
        mask: a folder of masks that are named like the cases. Only the lesions that lie within them are kept.
        previous_stage: the folder of a cascade's earlier masks.
        out_of_fold: predict each training case with the members that never saw it.
        splits: the model's splits_final.json, if it is not in nnUNet_preprocessed. It says which cases are
            training cases.
        save_probabilities: also write CASE.npz and CASE.pkl as stock nnU-Net does.
        overwrite: replace results that `output` holds already.
        num_parts: the number of calls that share the cases.
        part_id: which of those calls this is, from 0. It takes every `num_parts`-th case, starting with this one.
        read_workers: how many cases are read ahead of the network.
        write_workers: how many cases are written behind it.
        more_devices: devices besides the ensemble's own. Each loads the members, and takes a case when it is free.
        scheduler: the address of a Dask scheduler. Each worker loads the members once, on the device that the ensemble
            was asked for or else on its best one.
        progress: is called with the work that is done and the total.
    """
    if not 0 <= part_id < num_parts:
        raise UserError(f"-part_id must be from 0 to {num_parts - 1} with -num_parts {num_parts}, not {part_id}.")
    if scheduler and more_devices:
        raise UserError("A Dask worker uses one device. Start a worker for each, and name at most one -device.")
    for device in more_devices:
        choose_device(device)
    roi = shared(mask, scheduler) if mask else None
    outputs = Outputs.choose(ensemble.dataset, maps, labels, lesions, calibration, roi)
    folder = ImageFolder(
        images=shared(images, scheduler),
        previous_stage=shared(previous_stage, scheduler) if previous_stage else None,
        out_of_fold=out_of_fold,
        splits=shared(splits, scheduler) if splits else None,
    )
    source = NetworkSource(ensemble, folder, save_probabilities=save_probabilities)
    return write_result(
        source,
        shared(output, scheduler),
        outputs,
        CaseRunner(scheduler=scheduler, progress=progress),
        overwrite=overwrite,
        schedule=Overlapped(read_workers, write_workers, [partial(source.on, device) for device in more_devices]),
        part=slice(part_id, None, num_parts),
    )
