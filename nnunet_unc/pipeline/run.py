"""From a source of members to a result folder: the one procedure behind `predict`, `combine` and `apply`."""

import logging
import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from nnunet_unc.errors import CasesFailedError
from nnunet_unc.io.files import digest
from nnunet_unc.io.output_folder import OutputFolder
from nnunet_unc.pipeline.case_job import CaseJob
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.schedules import Schedule, run_side_by_side
from nnunet_unc.pipeline.source import MemberSource, SourceDescription
from nnunet_unc.results.records import RunRecord, RunSettings
from nnunet_unc.runtime.code_version import code_version
from nnunet_unc.runtime.parallel import Progress, default_workers, executor, run_cases

logger = logging.getLogger(__name__)
_PACKAGES = ("nnunet-unc", "nnunetv2", "torch", "numpy", "SimpleITK")


def write_result(
    source: MemberSource[Any],
    folder: Path,
    outputs: Outputs,
    *,
    overwrite: bool,
    progress: Progress,
    workers: int | None = None,
    scheduler: str | None = None,
    schedule: Schedule = run_side_by_side,
    part: slice = slice(None),
) -> list[str]:
    """Write the cases of `source` that `folder` does not hold whole, and return their names.

    Args:
        outputs: which maps are written, and how the masks are made.
        overwrite: do finished cases again, and replace results of other settings or inputs.
        workers, scheduler: the number of threads, or the address of a Dask scheduler.
        schedule: how the cases are spread over those.
        part: the part of the sorted cases that this process does.

    Raises:
        CasesFailedError: if some cases failed. The others are finished.
    """
    description = source.description
    threads = default_workers(workers)
    run = _describe_run(description, outputs, folder)
    output = OutputFolder(folder, description.command, description.inputs, task=[run.id, run.cases])
    failures: dict[str, str] = {}
    cases = run_cases(source.inspect, run.cases[part], failures, threads)
    if failures and not cases:
        raise CasesFailedError(failures)
    source.check_together(list(cases.values()))
    writer = ResultWriter(output, description.dataset, run, overwrite=overwrite)
    for caveat in run.caveats:
        logger.warning("%s", caveat)

    with executor(threads, scheduler) as pool, output:
        inputs = {name: case.inputs for name, case in cases.items()}
        provenances = {name: case.provenance for name, case in cases.items()}
        todo = [cases[name] for name in writer.plan(inputs, provenances, unreadable=set(failures))]
        source.start(writer, todo, len(cases) - len(todo), pool)
        schedule(CaseJob(source, writer, outputs, map_threads=0), todo, failures, pool, progress)
        writer.finish(complete=not failures)
    if failures:
        raise CasesFailedError(failures)
    return [case.name for case in todo]


def _describe_run(description: SourceDescription, outputs: Outputs, folder: Path) -> RunRecord:
    settings = RunSettings(**description.settings | outputs.settings)
    dataset = description.dataset
    images = description.images and description.images.absolute()
    labels = [dataset.labels.names, dataset.labels.values, dataset.labels.painted, dataset.labels.ignore]
    identity = [description.command, settings.model_dump(), description.ensemble, labels, dataset.ending]
    images_relative = None
    if images:
        with suppress(ValueError):  # on Windows, the two may lie on different drives
            images_relative = os.path.relpath(images.resolve(), folder.resolve())
    run = RunRecord(
        id=digest([identity, code_version()]),
        command=description.command,
        settings=settings,
        ensemble=description.ensemble,
        code=code_version(),
        versions={package: version(package) for package in _PACKAGES},
        members=description.members,
        cases=sorted(description.cases),
        images=str(images) if images else None,
        images_relative=images_relative,
        source=str(description.source.absolute()) if description.source else None,
    )
    return run.model_copy(update={"caveats": outputs.caveats(run)})
