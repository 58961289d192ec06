"""How one case's maps become its files and its record."""

import logging
from collections.abc import Mapping
from pathlib import Path

from nnunet_unc.lesions.boxed_map import BoxedMap
from nnunet_unc.lesions.label_map import LabelMap
from nnunet_unc.pipeline.folder_writer import ResultWriter
from nnunet_unc.pipeline.outputs import Outputs
from nnunet_unc.pipeline.p_real import LesionJudge
from nnunet_unc.pipeline.recalibrated import recalibrated, with_bounds
from nnunet_unc.pipeline.source import timed
from nnunet_unc.pipeline.tables import MapMeasures, tabulate
from nnunet_unc.results.applicability import applicable
from nnunet_unc.results.case import describe_mask
from nnunet_unc.results.failed_members import group_dice
from nnunet_unc.results.layout import NUMBERED_MAPS, Layout, copy_file, write_map
from nnunet_unc.results.maps import CaseMaps, mean_logit_probabilities
from nnunet_unc.results.masks import assess_labels
from nnunet_unc.results.records import BoxRecord, CaseRecord
from nnunet_unc.runtime.parallel import run_all
from nnunet_unc.uncertainty.findings import Assessment

logger = logging.getLogger(__name__)
Boxes = dict[str, BoxRecord]
"""The box of each stored map that has one, by the name of its file."""


def write_case(
    writer: ResultWriter, outputs: Outputs, name: str, source_maps: CaseMaps, record: CaseRecord, threads: int = 0
) -> None:
    """Write a case's mask, maps, members and record, and move them into the result folder.

    Args:
        source_maps, record: what the source of members gave for the case `name`.
        threads: how many maps are written beside the one that is being prepared.
    """
    result = writer.result
    count = result.run.count_members(record.inputs.members)
    holds = {
        label: applicable(outputs.calibration, result, label, scan=record.scan, edited=record.edited, members=count)
        for label in outputs.labels
    }
    with writer.staging() as stage:
        with timed("write", record):
            maps = recalibrated(source_maps.rounded(), outputs.calibration)
            if outputs.roi:
                maps = outputs.roi.added_to(maps, name)
            judge = LesionJudge(maps, mean_logit_probabilities(maps), outputs.thresholds, holds, count)
            mask = judge.mask() if maps.mask is None else LabelMap(maps.mask, maps.labels)
            if source_maps.calibration is None or outputs.roi:
                maps = with_bounds(maps, mask, outputs.thresholds, holds)
            assessments = assess_labels(
                maps, mask, outputs.labels, outputs.thresholds, stores_probability="probability" in outputs.maps
            )
            maps.save_members(stage.members_path(name))
            write_map(stage, stage.mask_path(name), BoxedMap.whole(mask.values), maps.grid)
            boxes, measured = _write_and_measure(stage, name, maps, judge, outputs, assessments, threads)
            if "lesions" in outputs.maps:
                boxes |= _write_numbered_maps(stage, name, maps, assessments, threads)
            if maps.save_as_stock:
                maps.save_as_stock(stage.folder)
            fields = tabulate(maps, judge, mask, assessments, measured, record.signals)
            fields["mask"] = describe_mask(mask.values, maps.grid)
        members = [result.run.members[number] for number in record.inputs.members]
        fields["group_dice"] = {label: group_dice(each.member_dice, members) for label, each in assessments.items()}
        fields["boxes"] = dict(sorted(boxes.items()))
        writer.commit(name, stage, CaseRecord.model_validate(dict(record) | fields))
    logger.log(logging.INFO if result.run.command == "predict" else logging.DEBUG, "%s is done.", name)


def _write_and_measure(
    stage: Layout,
    name: str,
    maps: CaseMaps,
    judge: LesionJudge,
    outputs: Outputs,
    assessments: Mapping[str, Assessment],
    threads: int,
) -> tuple[Boxes, list[MapMeasures]]:
    """Load each map once, for its file and for its measures. Exclusive labels share the file of their entropy."""
    files: dict[Path, tuple[str, list[str]]] = {}
    for label in outputs.labels:  # so that threads begin with different kinds, each of which is rounded once
        for kind in outputs.map_kinds:
            if maps.has(kind, label):
                files.setdefault(stage.map_path(kind, label, name), (kind, []))[1].append(label)

    def one_file(path: Path) -> tuple[Boxes, list[MapMeasures]]:
        kind, labels = files[path]
        entry = maps.table[kind, labels[0]]
        boxed = entry.load()
        if entry.file:
            for source, target in zip(stage.with_sidecars(entry.file), stage.with_sidecars(path), strict=True):
                copy_file(source, target)
        else:
            write_map(stage, path, boxed, maps.grid)
        measured = [MapMeasures.of(judge, kind, label, boxed, assessments[label]) for label in labels]
        return _box_of(stage, path, boxed), measured

    done = run_all(one_file, files, threads)
    boxes = {file: box for of_file, _ in done for file, box in of_file.items()}
    return boxes, [measures for _, measured in done for measures in measured]


def _write_numbered_maps(
    stage: Layout, name: str, maps: CaseMaps, assessments: Mapping[str, Assessment], threads: int
) -> Boxes:
    def one_file(key: tuple[str, str]) -> Boxes:
        kind, label = key
        path = stage.map_path(kind, label, name)
        boxed = BoxedMap.of_components(getattr(assessments[label], kind).components)
        write_map(stage, path, boxed, maps.grid)
        return _box_of(stage, path, boxed)

    keys = [(kind, label) for label in assessments for kind in NUMBERED_MAPS]
    return {file: box for of_file in run_all(one_file, keys, threads) for file, box in of_file.items()}


def _box_of(stage: Layout, path: Path, boxed: BoxedMap) -> Boxes:
    return {} if boxed.values.shape == boxed.shape else {stage.name_of(path): BoxRecord.of(boxed)}
