"""A deep ensemble against MC dropout (Molchanova et al. 2024): detection, LSU, and what explains it.

Every network is trained on fold 0. As in the paper, lesions are cut at 0.55 and have at least 3 voxels, and the
regression is fitted on the lesions of the training images and scored on those of the test images.
"""

import lab

LESIONS = ["--threshold", 0.55, "--min-lesion-voxels", 3]


def main() -> None:
    parser = lab.parser(__doc__)
    parser.add_argument("--trainer", default="nnUNetTrainerSmallLesion")
    parser.add_argument("--members", type=int, default=10, help="seeds, and dropout samples")
    parser.add_argument("--rates", nargs="+", default=["0.05", "0.1", "0.2"])
    parser.add_argument("--atlas", default="mni", help="as for explain; none for organs other than the brain")
    arguments = parser.parse_args()
    here, trainer = lab.Lab(arguments), arguments.trainer

    here.configure("deep", trainer, seeds=arguments.members)
    runs: dict[str, list[object]] = {
        "ensemble": ["-m", *(here.train(f"deep_seed{seed}", trainer, 0) for seed in range(arguments.members))]
    }
    for rate in arguments.rates:
        here.configure(name := f"dropout{rate}", trainer, f"dropout={rate}", "seed=0")
        runs[name] = ["-m", here.train(name, trainer, 0), "--samples", arguments.members]
    for name, members in runs.items():
        here.predict("imagesTs", f"test/{name}", *members, *LESIONS)
        here.predict("imagesTr", f"train/{name}", *members, *LESIONS)
    train, test = ([f"{split}/{name}" for name in runs] for split in ("train", "test"))
    here.report("report", *test)
    here.run(
        *("nnunet-unc", "explain", "--train", *train, "--test", *test, "-o", "explanation", "--paper"),
        *("--images", *here.images.values(), "--atlas", arguments.atlas),
        *("--reference", here.raw / "labelsTr", here.raw / "labelsTs"),
    )


if __name__ == "__main__":
    main()
