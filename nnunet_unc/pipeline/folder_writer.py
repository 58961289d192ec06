"""Writing a result folder so that a rerun, a kill at any moment or a second writer loses nothing."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from nnunet_unc.errors import DamagedFileError, UserError, name_some
from nnunet_unc.io.files import digest, sha256, to_json
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.output_folder import RUN_FILE, OutputFolder, checksums_of
from nnunet_unc.pipeline.rerun import EarlierCase, case_group
from nnunet_unc.pipeline.summary import TABLE_FILES, RunSummary
from nnunet_unc.results.layout import Layout, file_name
from nnunet_unc.results.records import CaseInputs, CaseRecord, Provenance, RunRecord
from nnunet_unc.results.result import ResultFolder
from nnunet_unc.runtime.parallel import default_workers, run_all

logger = logging.getLogger(__name__)
_OVERWRITE = "Choose another output folder, or pass --overwrite to replace it."
_RUN_FILES = (RUN_FILE, "dataset.json", "plans.json")
_CASES_AT_ONCE = 25


class ResultWriter:
    """Writes one run into an output folder, case by case.

    An earlier run's run.json and tables stay until the first new case is complete, and each of its cases stays until
    the same case is complete in the new run.

    Attributes:
        run: the record that run.json gets.
        earlier_run: the record that run.json held before, if it was there and whole.
    """

    def __init__(self, output: OutputFolder, dataset: Dataset, run: RunRecord, *, overwrite: bool) -> None:
        if len({file_name(label).casefold() for label in dataset.labels.names}) < len(dataset.labels.names):
            raise UserError("Two labels in dataset.json differ only in case, so their folders would mix. Rename one.")
        self.output = output
        self.dataset = dataset
        self.run = run
        self.overwrite = overwrite
        self.earlier_run = self._stored_run()
        self._has_begun = False
        self._planned: set[str] = set()

    @property
    def result(self) -> ResultFolder:
        """The result that is being written."""
        return ResultFolder(self.output.path, self.dataset, self.run)

    def _stored_run(self) -> RunRecord | None:
        if (self.output.path / RUN_FILE).is_file():
            with suppress(DamagedFileError):
                return RunRecord.read(self.output.path)
        return None

    def _inspect(self, case: str) -> EarlierCase:
        result = ResultFolder(self.output.path, self.dataset, self.earlier_run or self.run)
        return EarlierCase.inspect(self.output, result, case)

    def _dropped_cases(self) -> list[str]:
        """List the cases that the folder holds and this run does not."""
        return sorted(set(Layout(self.output.path, self.dataset).started_cases()) - set(self.run.cases))

    def plan(self, cases: Mapping[str, CaseRecord], unreadable: Collection[str]) -> list[str]:
        """Check what the folder holds against this run, and return the cases that are left to do.

        Args:
            cases: for each case that this process is to write, its inputs and its provenance as they are known now.
            unreadable: this process's other cases, whose inputs could not be read.

        Raises:
            UserError: before anything is changed, if results would be replaced without `overwrite`, or a mask that the
                user edited would no longer fit.
        """
        inputs = {case: record.inputs for case, record in cases.items()}
        with self.output.lock:
            layout = Layout(self.output.path, self.dataset)
            self.output.refuse_inputs([*_RUN_FILES, *(layout.name_of(layout.mask_path(case)) for case in inputs)])
            self.earlier_run = self._stored_run()
            dropped = self._dropped_cases()
            names = [*inputs, *dropped, *(unreadable if self.overwrite else ())]
            earlier = dict(zip(names, run_all(self._inspect, names, default_workers()), strict=True))
            if not self.overwrite:
                self._refuse_conflicts(earlier, inputs)
            for case, state in earlier.items():
                if state.is_ours and case not in unreadable:
                    self._protect_user_mask(case, state, inputs.get(case))
            self._planned = {*inputs, *(unreadable if self.overwrite else ())}
            superseded = {
                case: digest(state.record.inputs.model_dump())
                for case, state in earlier.items()
                if state.record and case in self._planned
                if case in unreadable or state.has_other_inputs(inputs[case], self.run)
            }
            self.run = self.run.model_copy(update={"superseded": superseded})
            if not any(state.record for state in earlier.values()) and not self._holds_cases_of_another_run():
                self._begin()

        todo = []
        for case in inputs:
            record = earlier[case].record
            is_done = record and record.run == self.run.id and earlier[case].whole and case not in superseded
            is_better_known = record and cases[case].provenance not in (record.provenance, Provenance.UNKNOWN)
            if self.overwrite or not is_done or is_better_known:
                todo.append(case)
        self._announce(earlier, todo)
        return todo

    def _holds_cases_of_another_run(self) -> bool:
        is_other = self.earlier_run is not None and self.earlier_run.id != self.run.id
        return is_other and bool(Layout(self.output.path, self.dataset).started_cases())

    def _refuse_conflicts(self, earlier: Mapping[str, EarlierCase], inputs: Mapping[str, CaseInputs]) -> None:
        folder = self.output.path
        records = {case: state.record for case, state in earlier.items() if state.record}
        if self.earlier_run is None and any(record.run != self.run.id for record in records.values()):
            raise UserError(f"{folder} holds results of another run, whose {RUN_FILE} is damaged or gone. {_OVERWRITE}")
        difference = self.earlier_run and _difference(self.earlier_run, self.run)
        if difference and self._holds_cases_of_another_run():
            raise UserError(f"{folder} was made with {difference}. {_OVERWRITE}")
        # A superseded case, or one of neither run, is left from an --overwrite that was interrupted, and may go.
        run = self.earlier_run or self.run
        conflicts = [
            case
            for case, record in records.items()
            if record.run == run.id and not run.has_superseded(case, record.inputs)
            if case not in inputs or earlier[case].has_other_inputs(inputs[case], self.run)
        ]
        if conflicts:
            raise UserError(f"{folder} holds results for other input files ({name_some(conflicts)}). {_OVERWRITE}")

    def _protect_user_mask(self, case: str, state: EarlierCase, inputs: CaseInputs | None) -> None:
        """Refuse to go on if the user's mask cannot stay as the mask of the new case. No `inputs` means none comes."""
        if not state.user_mask:
            return
        path = self.output.path / state.user_mask[0]
        remedy = "Move it elsewhere, or choose another output folder."
        if not state.is_ours:
            raise UserError(f"{path} was not written by nnunet-unc, so it is not replaced. {remedy}")
        if inputs is None or state.has_other_inputs(inputs, self.run):
            raise UserError(
                f"{path} was edited, so it is not replaced, but the inputs of {case} have changed or gone. {remedy}"
            )

    def _announce(self, earlier: Mapping[str, EarlierCase], todo: list[str]) -> None:
        if edited := [case for case, state in earlier.items() if state.user_mask and state.is_ours]:
            logger.warning(
                "The edited mask of %s is kept, and later commands use it. The tables in %s describe the predicted "
                "mask; `nnunet-unc apply` writes those of the edited one.",
                ", ".join(edited),
                self.output.path,
            )
        if outdated := [case for case in todo if self._is_from_other_code(earlier[case])]:
            logger.warning(
                "%d case(s) were made by another release of nnunet-unc or nnU-Net, so they are done again.",
                len(outdated),
            )

    def _is_from_other_code(self, state: EarlierCase) -> bool:
        return not self.overwrite and state.record is not None and state.record.code != self.run.code

    def _begin(self) -> None:
        """Make the folder this run's. The tables would look complete, so they go until `finish`."""
        self.output.remove("tables", formerly=TABLE_FILES)
        if not self._has_begun:
            self._adopt_superseded()
            self._write_run()
            self._has_begun = True

    def _adopt_superseded(self) -> None:
        """Take over from run.json which cases other processes of this run have found superseded."""
        stored = self._stored_run()
        on_record = stored.superseded if stored and stored.id == self.run.id else {}
        superseded = {case: inputs for case, inputs in on_record.items() if case not in self._planned}
        superseded |= {case: inputs for case, inputs in self.run.superseded.items() if case in self._planned}
        self.run = self.run.model_copy(update={"superseded": superseded})

    def _write_run(self) -> None:
        content = {"dataset.json": self.dataset.description, "plans.json": self.dataset.plans}
        content[RUN_FILE] = self.run.model_dump()
        with self.output.staging() as stage:
            for name, data in content.items():
                if data is not None:
                    (stage / name).write_bytes(to_json(data))
            is_damaged = (self.output.path / RUN_FILE).is_file() and self._stored_run() is None
            damaged = [RUN_FILE] if is_damaged else []
            self.output.commit("run", stage, checksums_of(stage), formerly=_RUN_FILES, damaged=damaged)

    @contextmanager
    def staging(self) -> Iterator[Layout]:
        """Yield the layout of a hidden folder, in which one case's files are written for `commit`."""
        with self.output.staging() as stage:
            (stage / "members").mkdir()
            yield Layout(stage, self.dataset)

    def commit(self, case: str, stage: Layout, record: CaseRecord) -> None:
        """Move a case's staged files into the folder, and its record last. A mask that the user edited stays."""
        checksums = checksums_of(stage.folder)
        if clash := checksums.keys() & set(_RUN_FILES):
            raise UserError(f"The case {case!r} would write over {self.output.path / clash.pop()}. Rename the case.")
        first = stage.name_of(stage.members_path(case))
        checksums = {first: checksums[first], **checksums}
        record = record.model_copy(
            update={"run": self.run.id, "code": self.run.code, "files": list(checksums), "checksums": dict(checksums)}
        )
        stage.record_path(case).write_bytes(json.dumps(record.model_dump(), separators=(",", ":")).encode())
        checksums[stage.name_of(stage.record_path(case))] = sha256(stage.record_path(case))
        with self.output.lock:
            earlier = self._inspect(case)
            self._protect_user_mask(case, earlier, record.inputs)
            self.output.refuse_inputs(checksums)
            self._begin()
            self.output.commit(
                case_group(case),
                stage.folder,
                checksums,
                formerly=earlier.record.files if earlier.record else (),
                keep=earlier.user_mask,
                damaged=earlier.damaged,
                keep_earlier=self._is_from_other_code(earlier),
            )

    def finish(self, *, complete: bool) -> None:
        """Write the tables and the final run.json from the cases that are finished by now, by any process.

        If this process's cases are `complete`, those of the earlier run that this one does not have are removed.
        """
        with self.output.lock:
            self._adopt_superseded()
            result = ResultFolder(self.output.path, self.dataset, self.run)
            self.earlier_run = self._stored_run()
            if self._holds_cases_of_another_run():  # no new case was finished, so the earlier result stays whole
                return
            if complete:
                for case in self._dropped_cases():
                    self._remove(case, result.layout)
            summary = RunSummary(self.run)
            for start in range(0, len(self.run.cases), _CASES_AT_ONCE):
                records = {}
                for case in self.run.cases[start : start + _CASES_AT_ONCE]:
                    with suppress(UserError):
                        records[case] = result.record(case)
                summary.add(records)
            self.run = self.run.model_copy(update=summary.run_fields())
            self._write_run()
            self.output.publish(summary.table_files(), "tables", formerly=TABLE_FILES)
        for warning in summary.warnings():
            logger.warning("%s", warning)

    def _remove(self, case: str, layout: Layout) -> None:
        state = self._inspect(case)
        names = [layout.name_of(layout.members_path(case)), layout.name_of(layout.record_path(case))]
        if not state.user_mask:
            self.output.remove(case_group(case), formerly=[*(state.record.files if state.record else []), *names])


def _difference(old: RunRecord, new: RunRecord) -> str | None:
    """Say in words how two runs differ, or return None if only the code that made them does."""
    old_settings = dict(old.settings)
    new_settings = dict(new.settings)
    changes = [
        "another calibration"
        if key == "calibration"
        else f"{key} {old_settings.get(key)} (now {new_settings.get(key)})"
        for key in {**old_settings, **new_settings}
        if (old_settings.get(key) or None) != (new_settings.get(key) or None)  # an unknown setting was off
    ]
    if changes:
        return ", ".join(changes)
    return "other models" if old.ensemble != new.ensemble or old.code == new.code else None
