"""Bringing a case into the atlas' space, in whichever way the user chose."""

import base64
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.location.atlas import Atlas, mni_atlas, mni_template, read_atlas
from nnunet_unc.interpret.location.brain import Brain, open_template, template_checksums
from nnunet_unc.interpret.location.registration import Fit, read_transform, register, registration_thumbnail
from nnunet_unc.interpret.options import LocationOptions
from nnunet_unc.io.files import listing
from nnunet_unc.io.images.volume import Volume

_TRANSFORM_ENDINGS = ("_0GenericAffine.mat", "0GenericAffine.mat", ".mat", ".tfm", ".txt", ".h5")
"""Of several files for one case, the one with the earliest ending counts."""


@dataclass(frozen=True)
class Registration:
    """Where one case lies in the template's space.

    Attributes:
        transform: the 4 x 4 affine from the template's RAS millimetres to the case's.
        fit: how well that lays the template on the case.
        problem: why it is not believed, or None if it is.
        thumbnail: a PNG by which to judge it.
    """

    transform: np.ndarray
    fit: Fit
    problem: str | None
    thumbnail: bytes


@dataclass(frozen=True)
class Locator:
    """An atlas, and the way by which cases get into its space.

    Attributes:
        atlas: the structures.
        template: the file of a brain in the atlas' space.
        in_mni: whether the images are in that space already.
        transforms: the file of each case's transform, if the user has them.
    """

    atlas: Atlas
    template: Path
    in_mni: bool
    transforms: Mapping[str, Path] | None

    @classmethod
    def open(cls, options: LocationOptions) -> "Locator":
        """Read the atlas and the template, and find the user's transforms."""
        template = options.template or mni_template()
        if not template.is_file():
            raise UserError(f"{template} is not a file. Check --template.")
        if not open_template(template).points.size:
            raise UserError(f"{template} holds no brain. Check --template.")
        atlas = read_atlas(options.atlas, options.names) if options.atlas else mni_atlas()
        transforms = _transform_files(options.transforms) if options.transforms else None
        return cls(atlas, template, options.in_mni, transforms)

    def locate(self, case: str, read_head: Callable[[], Volume], head_key: Any, cache: Cache) -> Registration:
        """Register a case, or check the user's transform for it.

        Args:
            case: the name of the case.
            read_head: gives the image to register. It is not called if the cache has the answer.
            head_key: JSON data that determine that image.
            cache: where the answer is kept.
        """
        given = self._given_transform(case)

        def compute() -> dict[str, Any]:
            head = read_head()
            template = open_template(self.template)
            brain = Brain.of(head)
            if given is None:
                transform = register(brain, template)
                fit = Fit.of(brain, head.grid, template, transform)
            else:
                transform = given
                fit = Fit.of_given(brain, head.grid, template, given)
            thumbnail = base64.b64encode(registration_thumbnail(head, template, transform)).decode()
            return {"transform": transform.tolist(), "fit": asdict(fit), "thumbnail": thumbnail}

        key = ["registration", head_key, template_checksums(self.template), None if given is None else given.tolist()]
        entry = cache.get(key, compute)
        fit = Fit(**entry["fit"])
        problem = fit.problem(strict=given is None)
        return Registration(np.array(entry["transform"], float), fit, problem, base64.b64decode(entry["thumbnail"]))

    def _given_transform(self, case: str) -> np.ndarray | None:
        if self.in_mni:
            return np.eye(4)
        if self.transforms is None:
            return None
        if case not in self.transforms:
            raise UserError(f"--transforms has no {case}.tfm (or .mat, .txt, .h5). Add it.")
        return read_transform(self.transforms[case])

    def notices(self, registrations: Mapping[str, Registration]) -> Iterator[str]:
        """Yield what a reader must know about the atlas and about the registrations, which are by case."""
        if self.atlas.merged:
            yield (
                f"In the atlas, {len(self.atlas.merged)} name(s), such as {self.atlas.merged[0]!r}, belong to several "
                "label values, which count as one structure. If those are left and right, give the table a column "
                "`hemisphere`."
            )
        if self.in_mni:
            remedy = loose_remedy = "Leave out --in-mni to have them registered"
        elif self.transforms is not None:
            remedy = "Check that the template was the fixed image, or leave out --transforms"
            loose_remedy = "Leave out --transforms to have them registered"
        else:
            remedy = loose_remedy = "Try another --channel or your own --transforms"
        failed = sorted(case for case, registration in registrations.items() if registration.problem)
        if failed:
            yield (
                f"{len(failed)} of {len(registrations)} case(s) do not fit the template, so their lesions have no "
                f"location ({failed[0]}: {registrations[failed[0]].problem}). {remedy}. If these are no whole brains, "
                "pass --atlas none."
            )
        loose = [each for each in registrations.values() if not each.problem and each.fit.problem(strict=True)]
        if loose:
            yield (
                f"{len(loose)} of {len(registrations)} case(s) fit the template only loosely, as after an alignment "
                f"without scaling, so their locations are rough. {loose_remedy}."
            )


def _transform_files(folder: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    paths = listing(folder)
    for ending in _TRANSFORM_ENDINGS:
        for path in paths:
            if path.name.endswith(ending):
                files.setdefault(path.name.removesuffix(ending), path)
    return files
