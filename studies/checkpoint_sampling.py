"""A conventional five-fold model against checkpoint sampling (Heylen et al. 2025), one change at a time.

conventional   the folds' final checkpoints, with their logits averaged as stock nnU-Net does
probabilities  the same five, with their probabilities averaged
sampled        every snapshot of every fold
calibrated     the same, with a calibration that was fitted on the training cases, out of fold
repaired       no snapshots: `conventional` with a calibration that was fitted on its own out-of-fold predictions
"""

from pathlib import Path

import lab

TRAINER = "nnUNetTrainerCheckpointSampling"


def main() -> None:
    parser = lab.parser(__doc__)
    parser.add_argument("--model", type=Path, help="a model with snapshots, in place of training one")
    parser.add_argument("--splits", type=Path, help="its splits_final.json, if it was not made by our trainers")
    arguments = parser.parse_args()
    here = lab.Lab(arguments)
    if arguments.model:
        model = arguments.model.absolute()
    else:
        here.configure("sampled", TRAINER)
        for fold in range(5):
            model = here.train("sampled", TRAINER, fold)

    finals = ["-m", model, "-chk", "checkpoint_final.pth"]
    here.predict("imagesTs", "conventional", *finals, "--average", "logits")
    here.predict("imagesTs", "probabilities", *finals)
    here.predict("imagesTs", "sampled", "-m", model)
    splits = ["--splits", arguments.splits.absolute()] if arguments.splits else []
    for new, raw, members in (("calibrated", "sampled", ["-m", model]), ("repaired", "conventional", finals)):
        here.predict("imagesTr", held_out := f"{raw}_out_of_fold", *members, "--out-of-fold", *splits)
        fit = ["-i", held_out, "--reference", here.raw / "labelsTr", "-o", f"{new}.json"]
        here.run("nnunet-unc", "calibrate", *fit, "--overwrite")
        here.run("nnunet-unc", "apply", "-i", raw, "-o", new, "--calibration", f"{new}.json", "--overwrite")
    here.report("report", "conventional", "probabilities", "sampled", "calibrated", "repaired")


if __name__ == "__main__":
    main()
