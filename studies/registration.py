"""How well do real heads fit the template, and how far from a registration do right and wrong alignments lie?

Dataset502's heads are aligned to MNI without scaling, and Dataset501's are in the scanner's space. The limits in
interpret/location/registration.py must let the first pass as aligned, and neither the second nor their inverted
transforms.
"""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd

from nnunet_unc.interpret.location.atlas import mni_atlas, mni_template
from nnunet_unc.interpret.location.brain import Brain, open_template
from nnunet_unc.interpret.location.registration import Fit, offset_between, register
from nnunet_unc.interpret.location.structures import location_table
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.lesions.components import Components


def measure(image: Path) -> dict[str, float]:
    """Register a head, and compare that with leaving it where it is and with the inverted transform."""
    head, template = Volume.read(image), open_template(mni_template())
    brain = Brain.of(head)
    registered = register(brain, template)
    reference = image.parents[1] / image.parent.name.replace("images", "labels") / f"{image.name[:-12]}.nii.gz"
    lesions = Components.of_mask(Volume.read(reference).voxels > 0, 18)
    structures = [location_table(lesions, head.grid, mni_atlas(), t)["structure"] for t in (registered, np.eye(4))]
    return asdict(Fit.of(brain, head.grid, template, registered)) | {
        "offset_mm": offset_between(np.eye(4), registered, template),
        "inverted_mm": offset_between(np.linalg.inv(registered), registered, template),
        "lesions": len(structures[0]),
        "in another structure": (structures[0] != structures[1]).sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the datasets in raw/")
    images = sorted(parser.parse_args().data.glob("raw/Dataset50[12]_*/images*/*.nii.gz"))
    table = pd.DataFrame.from_dict({image.name: measure(image) for image in images}, orient="index")
    print(table.round(2).to_string())


if __name__ == "__main__":
    main()
