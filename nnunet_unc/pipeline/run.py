"""From a source of members to a result folder: the one procedure behind `predict`, `combine` and `apply`."""

import logging
import os
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunet_unc.errors import CasesFailedError
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.pipeline.case_writer import write_case
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.rerun import run_identity
from nnunet_unc.pipeline.schedules import Schedule, run_side_by_side
from nnunet_unc.pipeline.source import MemberSource, PendingCase
from nnunet_unc.results.applicability import caveats, require_false_share
from nnunet_unc.results.records import RunRecord, RunSettings
from nnunet_unc.results.result import ResultFolder
from nnunet_unc.runtime.code_version import REVISIONS, code_version
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
_PACKAGES = ("nnunet-unc", "nnunetv2", "torch", "numpy", "SimpleITK")


def write_result(
    source: MemberSource[Any],
    folder: Path,
    outputs: Outputs,
    runner: CaseRunner,
    *,
    overwrite: bool,
    schedule: Schedule = run_side_by_side,
    part: slice = slice(None),
) -> list[str]:
    """Write the cases of `source` that `folder` does not hold whole, and return their names.

    Args:
        outputs: which maps are written, and how the masks are made.
        overwrite: do finished cases again, and replace results of other settings or inputs.
        schedule: how the cases are spread over the runner's workers.
        part: the part of the sorted cases that this process does.

    Raises:
        CasesFailedError: if some cases failed. The others are finished.
    """
    run = _describe_run(source, outputs, folder)
    require_false_share(ResultFolder(folder, source.dataset, run))
    roi = outputs.roi
    inputs = [*source.inputs, roi.folder] if roi else source.inputs
    output = OutputFolder(folder, source.command, inputs, task=[run.id, run.cases])

    def inspect(name: str) -> PendingCase:
        return roi.among_inputs(source.inspect(name)) if roi else source.inspect(name)

    cases = runner.run_here(inspect, run.cases[part])
    if not cases:
        runner.raise_failures()
    source.check_together(list(cases.values()))
    writer = ResultWriter(output, source.dataset, run, overwrite=overwrite)
    for caveat in run.caveats:
        logger.warning("%s", caveat)

    with runner, output:
        records = {name: case.record for name, case in cases.items()}
        todo = [cases[name] for name in writer.plan(records, unreadable=set(runner.failures))]
        source.announce(todo, len(cases) - len(todo), on_cluster=runner.on_cluster)
        schedule(source, todo, partial(write_case, writer, outputs), output.scratch, runner)
        is_replaced = writer.finish(runner)
    if runner.failures and not is_replaced:
        raise CasesFailedError(runner.failures, f"{folder} still holds the earlier result")
    runner.raise_failures()
    return [case.name for case in todo]


def _describe_run(source: MemberSource[Any], outputs: Outputs, folder: Path) -> RunRecord:
    settings = RunSettings(**source.settings | outputs.settings)
    dataset = source.dataset
    images = source.images and source.images.absolute()
    images_relative = None
    if images:
        with suppress(ValueError):  # on Windows, the two may lie on different drives
            images_relative = os.path.relpath(images.resolve(), folder.resolve())
    run = RunRecord(
        id="",
        command=source.command,
        settings=settings,
        ensemble=source.ensemble,
        code=code_version(),
        revision=REVISIONS[source.command],
        versions={package: version(package) for package in _PACKAGES},
        members=source.members,
        validated_checkpoints=list(source.validated_checkpoints),
        cases=sorted(source.cases),
        images=str(images) if images else None,
        images_relative=images_relative,
        source=source.earlier_result.absolute().name if source.earlier_result else None,
    )
    return run.model_copy(
        update={"id": run_identity(run, dataset), "caveats": list(caveats(ResultFolder(folder, dataset, run)))}
    )
