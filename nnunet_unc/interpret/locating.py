"""Bringing a case into the atlas' space, in whichever way the user chose."""

import base64
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.atlas import Atlas, Volume, mni_atlas, mni_template, read_atlas
from nnunet_unc.interpret.brain import Brain, open_template
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.registration import Fit, read_transform, register
from nnunet_unc.interpret.thumbnails import registration_thumbnail
from nnunet_unc.io.files import listing, sha256

_TRANSFORM_ENDINGS = ("_0GenericAffine.mat", "0GenericAffine.mat", ".mat", ".tfm", ".txt", ".h5")


@dataclass(frozen=True)
class Registration:
    transform: np.ndarray
    fit: Fit
    problem: str | None
    thumbnail: bytes


@dataclass(frozen=True)
class Locator:
    atlas: Atlas
    template: Path
    in_mni: bool
    transforms: Mapping[str, Path] | None

    @classmethod
    def choose(
        cls, atlas: Path | None, names: Path | None, template: Path | None, transforms: Path | None, *, in_mni: bool
    ) -> "Locator":
        """Without `atlas` and `template`, they are the default ones in MNI space."""
        if in_mni and transforms:
            raise UserError("Images that are in MNI space need no transforms. Pass --in-mni or --transforms.")
        if (names or template) and not atlas:
            raise UserError("--atlas-names and --template go with your own atlas. Pass --atlas FILE too.")
        files = None
        if transforms:
            paths = listing(transforms)
            files = {
                p.name.removesuffix(e): p for e in reversed(_TRANSFORM_ENDINGS) for p in paths if p.name.endswith(e)
            }
        if not open_template(template := template or mni_template()).points.size:
            raise UserError(f"{template} holds no brain. Check --template.")
        return cls(read_atlas(atlas, names) if atlas else mni_atlas(), template, in_mni, files)

    def locate(self, case: str, checksum: str, read: Callable[[], Volume], cache: Cache) -> Registration:
        """`checksum` stands for the image that `read` gives."""
        given = np.eye(4) if self.in_mni else None
        if self.transforms is not None:
            if case not in self.transforms:
                raise UserError(f"--transforms has no {case}.tfm (or .mat, .txt, .h5). Add it.")
            given = read_transform(self.transforms[case])

        def compute() -> dict[str, Any]:
            head, template = read(), open_template(self.template)
            brain = Brain.of(head)
            transform = register(brain, template) if given is None else given
            return {
                "transform": transform.tolist(),
                "fit": asdict((Fit.of if given is None else Fit.of_given)(brain, head.grid, template, transform)),
                "thumbnail": base64.b64encode(registration_thumbnail(head, template, transform)).decode(),
            }

        key = ["registration", checksum, sha256(self.template), None if given is None else given.tolist()]
        stored = cache.get(key, compute)
        fit, thumbnail = Fit(**stored["fit"]), base64.b64decode(stored["thumbnail"])
        return Registration(np.array(stored["transform"], float), fit, fit.problem(ours=given is None), thumbnail)

    def notices(self, registrations: Mapping[str, Registration]) -> Iterator[str]:
        option = "--in-mni" if self.in_mni else "--transforms" if self.transforms is not None else None
        if failed := {case: own.problem for case, own in registrations.items() if own.problem}:
            remedy = {
                None: "Try another --channel or your own --transforms",
                "--in-mni": "Leave out --in-mni to have them registered",
                "--transforms": "Check that the template was the fixed image, or leave out --transforms",
            }[option]
            yield (
                f"{len(failed)} of {len(registrations)} case(s) do not fit the template, so their lesions have no "
                f"location ({min(failed)}: {failed[min(failed)]}). {remedy}. If these are no whole brains, pass "
                "--atlas none."
            )
        if loose := [case for case, own in registrations.items() if own.fit.problem(ours=True) and case not in failed]:
            yield (
                f"{len(loose)} of {len(registrations)} case(s) fit the template only loosely, as after an alignment "
                f"without scaling, so their locations are rough. Leave out {option} to have them registered."
            )
