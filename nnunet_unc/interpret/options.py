"""The choices that a user makes for `explain`. Creating them refuses those that contradict each other."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.location.atlas_names import names_beside

MAX_SEEDS = 100
Z_BIN_WIDTH = 0.1
RAW_BIN_WIDTH = 25


@dataclass(frozen=True, kw_only=True)
class AppearanceOptions:
    """How a lesion's appearance becomes features.

    Attributes:
        normalize: whether the user wants z-scores. A parameter file overrides that; see `z_scores`.
        masked: whether z-scores are taken within the user's masks, and not within the image's foreground.
        chosen_bin_width: the width of a grey level, or None for the default; see `bin_width`.
        parameters: a parameter file with which PyRadiomics runs in place of our own radiomics.
        surroundings: whether to describe the tissue around each lesion too.
    """

    normalize: bool = True
    masked: bool = False
    chosen_bin_width: float | None = None
    parameters: Path | None = None
    surroundings: bool = True

    def __post_init__(self) -> None:
        if self.chosen_bin_width is not None and not 0 < self.chosen_bin_width < math.inf:
            raise UserError(f"--bin-width must be positive, not {self.chosen_bin_width}.")
        if self.parameters and (self.chosen_bin_width or self.masked):
            raise UserError(
                "With --radiomics-params, that file says how intensities enter. Leave out --bin-width and --mask."
            )
        if self.masked and not self.normalize:
            raise UserError("--mask is where intensities are normalised. Leave it out, or --no-normalize.")

    @property
    def z_scores(self) -> bool:
        """Whether we z-score each channel."""
        return self.normalize and not self.parameters

    @property
    def bin_width(self) -> float:
        """The width of a grey level, in z-scores or in raw intensities."""
        return self.chosen_bin_width or (Z_BIN_WIDTH if self.z_scores else RAW_BIN_WIDTH)


@dataclass(frozen=True, kw_only=True)
class LocationOptions:
    """How lesions are located in the brain.

    Attributes:
        atlas: a label image, or None for the default atlas.
        names: the file of that image's names, if it does not lie beside it.
        template: a brain in that image's space, if that is not MNI.
        in_mni: whether the images are in the atlas' space already.
        transforms: a folder with each case's ITK affine.
    """

    atlas: Path | None = None
    names: Path | None = None
    template: Path | None = None
    in_mni: bool = False
    transforms: Path | None = None

    def __post_init__(self) -> None:
        if self.in_mni and self.transforms:
            raise UserError("Images that are in MNI space need no transforms. Pass --in-mni or --transforms.")
        if (self.names or self.template) and not self.atlas:
            raise UserError("--atlas-names and --template go with your own atlas. Pass --atlas FILE too.")

    @property
    def files(self) -> list[Path]:
        """The user's files and folders that these options read."""
        names = self.names or (names_beside(self.atlas) if self.atlas else None)
        return [path for path in (self.atlas, names, self.template, self.transforms) if path]


@dataclass(frozen=True, kw_only=True)
class RegressionConfig:
    """What is regressed, and how often.

    Attributes:
        target: a column of lesions.csv, or at case scale of cases.csv. None stands for LSU or PSU.
        scale: whether a row is a lesion or a case.
        seeds: how often the cross-validation is repeated with other folds.
    """

    target: str | None = None
    scale: Literal["lesion", "case"] = "lesion"
    seeds: int = 10

    def __post_init__(self) -> None:
        if self.scale not in ("lesion", "case") or not 1 <= self.seeds <= MAX_SEEDS:
            raise UserError(
                f"The scale is lesion or case, with 1 to {MAX_SEEDS} seeds, not {self.scale!r} with {self.seeds}."
            )

    @property
    def default_target(self) -> str:
        """The column that is explained unless the user names one."""
        return "lsu" if self.scale == "lesion" else "psu"
