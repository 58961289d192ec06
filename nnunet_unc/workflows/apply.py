"""A new result folder from an old one, with a calibration, other lesion options or a reader's decisions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnunet_unc.calibration.fitted import Calibration
from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.io.files import StrPath, digest, sha256
from nnunet_unc.parallel import Progress, default_workers, no_progress, run_cases
from nnunet_unc.results.case import CaseResult, stored_calibration, stored_cut
from nnunet_unc.results.decisions import KINDS, Decision, corrected, read_decisions
from nnunet_unc.results.folder import open_predictions
from nnunet_unc.results.outputs import Outputs, is_large, timed, write_case
from nnunet_unc.results.writer import ResultWriter, describe_run


def apply(
    source: StrPath,
    output: StrPath,
    *,
    threshold: float | None = None,
    connectivity: int | None = None,
    min_lesion_voxels: int | None = None,
    calibration: StrPath | None = None,
    decisions: StrPath | None = None,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress = no_progress,
) -> list[str]:
    """Redo the masks and lesions of a result folder or a stock probability folder. Returns the cases done now.

    Lesion options that are not given stay as they were, or become those of `calibration`. `decisions` is the CSV that
    the review page saves: rejected lesions leave the masks and accepted candidates join them. Reruns are as for
    `predict`.
    """
    source, output = Path(source), Path(output)
    if output.resolve() == source.resolve():
        raise UserError(f"{output} is the source. Choose a new folder, so that the old result stays as it is.")
    folder = open_predictions(source)
    earlier, scheme = folder.run, folder.dataset.labels
    given = {"threshold": threshold, "connectivity": connectivity, "min_lesion_voxels": min_lesion_voxels}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    recut, reviewed = bool(changes or calibration), bool(decisions or earlier["settings"].get("reviewed"))
    if recut and reviewed:
        raise UserError(
            "Decisions belong to the lesions that were reviewed, and cutting the masks anew would undo them. "
            "Apply the options first, review that result, then apply the decisions."
        )
    if calibration and stored_calibration(folder):
        raise UserError(f"{source} is calibrated already. Apply the calibration to the raw result that it came from.")
    if recut and list(folder.labels()) != list(scheme.names):
        raise UserError(f"{source} lacks the probability of some labels. Predict again without --maps and --labels.")
    fitted = Calibration.read(Path(calibration)) if calibration else stored_calibration(folder)
    base = fitted.lesion_options if fitted and calibration else stored_cut(folder).options
    outputs = Outputs.choose(scheme, earlier["settings"].get("maps"), folder.labels(), replace(base, **changes), fitted)
    decided = read_decisions(Path(decisions), folder.cases(), outputs.labels) if decisions else {}
    failures: dict[str, str] = {}
    cases = sorted({*folder.cases(), *folder.unfinished()})

    def inspect(case: str) -> tuple[dict[str, Any], bool]:
        inputs = folder.require(case)["inputs"]
        verdicts = [(d.label, d.kind, d.number, d.accepted) for d in decided.get(case, [])]
        inputs = inputs | {"applied": digest([inputs.get("applied"), sha256(folder.mask_path(case)), verdicts])}
        return inputs, is_large(folder.grid(case), folder.dataset.labels)

    inspected = run_cases(inspect, cases, failures, default_workers(workers))
    if not inspected:
        raise CasesFailedError(failures)
    workers = 0 if any(large for _, large in inspected.values()) else default_workers(workers)
    details = {key: value for key, value in earlier.items() if key in ("images", "shortcut")}
    settings = earlier["settings"] | outputs.settings | {"reviewed": reviewed, "save_probabilities": False}
    run = describe_run(
        "apply",
        folder.dataset,
        settings,
        earlier["members"],
        earlier["ensemble"],
        cases,
        source=str(source.absolute()),
        **details,
    )
    result = ResultWriter(output, folder.dataset, outputs.with_caveats(run))
    todo = result.claim({case: inputs for case, (inputs, _) in inspected.items()}, overwrite=overwrite)

    def apply_case(name: str) -> None:
        seconds: dict[str, float] = {}
        record = folder.require(name) | {"inputs": inspected[name][0], "seconds": seconds}
        with result.staging(name, record) as stage, timed("write", seconds):
            case = CaseResult.open(folder, name)
            maps = outputs.calibrated(case.maps, case.grid, run) if calibration else case.maps
            mask = None if recut else _corrected_mask(case, decided.get(name, []))
            record |= write_case(stage, name, maps, case.grid, outputs, 0, mask)

    run_cases(apply_case, todo, failures, workers, progress)
    result.finish()
    if failures:
        raise CasesFailedError(failures)
    return todo


def _corrected_mask(case: CaseResult, decisions: list[Decision]) -> np.ndarray:
    findings = {}
    for label in {decision.label for decision in decisions}:
        found = case.assessment(label)
        for kind, part in zip(KINDS, (found.lesions, found.candidates), strict=True):
            findings[label, kind] = part.components
    ordered = dict(sorted(findings.items(), key=lambda item: case.maps.labels.index(item[0][0])))
    return corrected(case.mask, case.name, decisions, ordered, case.maps.labels)
