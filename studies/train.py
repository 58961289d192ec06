"""The studies' first step: train their small 2D networks. A rerun skips what is done.

Each cohort gets five folds with ten snapshots each. The nodules' fold 0 also gets further seeds, for a deep ensemble,
and networks with dropout. A training is ended at its final checkpoint: nnU-Net's validation is not needed here.
"""

from lab import DATASETS, DROPOUT_RATES, ENSEMBLE_SIZE, FINAL, TRAINER, Job, Lab, add_device, parser

SETTINGS = {
    "nodules": ["features=8,16,32,32", "batch_size=8", "learning_rate=0.005"],
    "hippocampus": ["features=16,32,48", "batch_size=16"],
}
# In so few iterations, nnU-Net's own optimiser is slow to find any foreground.
SHARED_SETTINGS = ["epochs=30", "iterations_per_epoch=20", "validation_iterations=1", "optimizer=adam"]


def configurations(cohort: str) -> dict[str, list[str]]:
    """Return the name of each of a cohort's configurations, with the arguments of `configure` that set it apart."""
    sampled = {"sampled": ["--set=seed=0"]}
    if cohort != "nodules":
        return sampled
    dropout = {f"dropout{rate}": ["--set", "seed=0", "snapshots=0", f"dropout={rate}"] for rate in DROPOUT_RATES}
    return {**sampled, "deep": ["--set=snapshots=0", f"--seeds={ENSEMBLE_SIZE}"], **dropout}


def trainings(cohort: str) -> list[tuple[str, int]]:
    """Return the configuration and the fold of each network. Fold 0 of `sampled` is the deep ensemble's seed 0."""
    networks = [("sampled", fold) for fold in range(5)]
    if cohort == "nodules":
        networks += [(f"dropout{rate}", 0) for rate in DROPOUT_RATES]
        networks += [(f"deep_seed{seed}", 0) for seed in range(1, ENSEMBLE_SIZE)]
    return networks


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--cohorts", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    options.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="other trainer settings")
    add_device(options)
    arguments = options.parse_args()
    lab = Lab(arguments)

    jobs = []
    for cohort in arguments.cohorts:
        dataset = DATASETS[cohort]
        number = dataset.removeprefix("Dataset")[:3]
        plan = [
            "nnUNetv2_plan_and_preprocess",
            "-d",
            number,
            "-c",
            "2d",
            "-np",
            arguments.jobs,
            "-npfp",
            arguments.jobs,
        ]
        lab.run([Job(f"{cohort}/preprocess", plan)])
        values = dict(setting.split("=") for setting in [*SHARED_SETTINGS, *SETTINGS[cohort], *arguments.set])
        settings = [f"--set={key}={value}" for key, value in values.items()]
        for name, particular in configurations(cohort).items():  # one at a time, since they all write the plans
            configure = ["nnunet-unc", "configure", "-d", dataset, "-c", "2d", "--name", name, *settings, *particular]
            lab.run([Job(f"{cohort}/configure-{name}", configure)])
        lab.exit_if_any_failed()
        for name, fold in trainings(cohort):
            train = ["nnUNetv2_train", dataset, name, fold, "-tr", TRAINER, "-device", arguments.device, "--c"]
            final = lab.model(cohort, name) / f"fold_{fold}" / FINAL
            jobs.append(
                Job(f"{cohort}/train-{name}-{fold}", train, stop_at=final, environment={"nnUNet_n_proc_DA": "0"})
            )
    lab.run(jobs)
    lab.exit_if_any_failed()


if __name__ == "__main__":
    main()
