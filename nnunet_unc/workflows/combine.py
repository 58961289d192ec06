"""Combine output folders of stock nnU-Net, one for each member, into a result folder."""

from collections.abc import Sequence

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import StrPath, as_list
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.pipeline.from_stock import StockSource
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.run import write_result
from nnunet_unc.results.opening import open_members
from nnunet_unc.runtime.parallel import Progress, no_progress, shared
from nnunet_unc.runtime.runner import CaseRunner
from nnunet_unc.settings import Average


def combine(
    folders: Sequence[StrPath],
    output: StrPath,
    *,
    average: Average = "probabilities",
    maps: Sequence[str] | None = None,
    labels: Sequence[str] | None = None,
    lesions: LesionOptions | None = None,
    calibration: StrPath | None = None,
    mask: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Combine folders that `nnUNetv2_predict` wrote, and return the cases that were done now. No network is run.

    Members whose cases, labels or grids differ are refused before anything is written. Reruns are as for `predict`.

    Args:
        folders: one for each member, saved with --save_probabilities. If none has probabilities, the masks vote, and
            the result has lesion and case tables but no maps of probability or uncertainty. A model's folder, or its
            fold_N/validation folders together, are one out-of-fold member.
        output: the result folder.
        average: "logits" takes the probability and the mask from the mean logits, as stock nnU-Net does.
        maps: the kinds of map to write; by default all.
        labels: the labels that get maps and tables; by default all.
        lesions: how lesions are cut from the probabilities.
        calibration: a file that `calibrate` wrote.
        mask: a folder of masks that are named like the cases. Only the lesions that lie within them are kept.
        overwrite: replace results that `output` holds already.
        workers: the number of cases that are worked on at once; by default one for each core, up to 8.
        scheduler: the address of a Dask scheduler, whose workers then do the cases.
        progress: is called with the number of cases that are done, and the total.
    """
    source = StockSource(open_members(as_list(folders)), average, check_images=bool(calibration))
    if source.from_masks:
        if calibration or set(maps or ()) - {"lesions"}:
            raise UserError(
                "These folders hold only masks, so there is no probability to calibrate or to make maps from. "
                "Leave out --calibration and --maps, or predict with --save_probabilities."
            )
        maps = ["lesions"] if maps is None else maps
    roi = shared(mask, scheduler) if mask else None
    outputs = Outputs.choose(source.dataset, maps, labels, lesions, calibration, roi)
    runner = CaseRunner(workers, scheduler, progress)
    return write_result(source, shared(output, scheduler), outputs, runner, overwrite=overwrite)
