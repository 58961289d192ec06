"""The images, references and masks that the user gives to `explain`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.train_test import TrainTestRuns
from nnunet_unc.io.images.grid import Grid
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.results.images import ResultImages
from nnunet_unc.results.result import Result


@dataclass(frozen=True, kw_only=True)
class InputFiles:
    """The user's files, each by case.

    Attributes:
        dataset: says how they are read.
        images: the files of each case, by channel number.
        references: the reference masks. A case may lack one.
        masks: the masks within which to z-score.
    """

    dataset: Dataset
    images: Mapping[str, Mapping[int, Path]]
    references: Mapping[str, Path]
    masks: Mapping[str, Path]

    @classmethod
    def find(
        cls, runs: TrainTestRuns, *, images: Sequence[Path], references: Sequence[Path], masks: Sequence[Path]
    ) -> "InputFiles":
        """Look for the files of the runs' cases in these folders."""
        dataset = runs.dataset
        reference_files = runs.find(references, dataset.masks)
        if references and not reference_files:
            raise UserError(
                f"{references[0]} holds no reference for any case, such as {next(iter(runs.split_of))}. "
                "Check --reference, or leave it out."
            )
        return cls(
            dataset=dataset,
            images=runs.find(images, lambda folder: dataset.images(folder)[0]),
            references=reference_files,
            masks=runs.find(masks, dataset.masks),
        )

    def image_files(self, case: str) -> list[Path]:
        """Return a case's image files in channel order."""
        if case not in self.images:
            raise UserError(f"--images has no {case}_0000{self.dataset.ending}. Add it, or name its folder too.")
        return self.dataset.channel_files(case, self.images[case])

    def require_predicted(self, case: str, result: Result) -> None:
        """Refuse a case's images unless they are those that `result` was predicted from."""
        folder = self.image_files(case)[0].parent
        ResultImages(result, folder, self.images, named_by_user=True).of_case(case, result.record(case))

    def read_channels(self, case: str, grid: Grid) -> list[Volume]:
        """Read a case's channels, in the axis order of `grid`."""
        scan = self.dataset.reader.read(self.image_files(case))
        if len(scan.channels) != len(self.dataset.channels):
            raise UserError(f"{scan.grid.path} does not give the channels {list(self.dataset.channels)}. Check it.")
        return [volume.aligned_to(grid) for volume in scan.volumes()]
