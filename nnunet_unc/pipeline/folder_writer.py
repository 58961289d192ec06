"""Writing a result folder so that a rerun, a kill at any moment or a second writer loses nothing."""

import json
import logging
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from nnunet_unc.errors import DamagedFileError, UserError, name_some
from nnunet_unc.io.files import digest, sha256, to_json
from nnunet_unc.io.nnunet.dataset import Dataset
from nnunet_unc.io.output_folder import RUN_FILE, OutputFolder, checksums_of
from nnunet_unc.pipeline.rerun import EarlierCase, case_group, difference, run_identity
from nnunet_unc.pipeline.summary import TABLE_FILES, RunSummary
from nnunet_unc.pipeline.waiting import WaitingCases
from nnunet_unc.results.identity import is_other_scan, keeps_identity
from nnunet_unc.results.layout import Layout, file_name
from nnunet_unc.results.records import FORMAT, PRIVATE_FIELDS, CaseInputs, CaseRecord, Provenance, RunRecord
from nnunet_unc.results.result import ResultFolder
from nnunet_unc.runtime.parallel import default_workers, run_all
from nnunet_unc.runtime.runner import CaseRunner

logger = logging.getLogger(__name__)
_OVERWRITE = "Choose another output folder, or pass --overwrite to replace it."
_RUN_FILES = (RUN_FILE, "dataset.json", "plans.json")


class ResultWriter:
    """Writes one run into an output folder, case by case.

    A case replaces its predecessor of the same run once it is complete. If the folder holds the cases of another run,
    which must not mix with these, the new cases wait until each of those has a successor.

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
        self._must_wait = False
        self._has_lost_records = False
        self._other_scans: dict[str, str] = {}
        self._earlier_images: dict[str, list[str]] = {}
        self._planned: set[str] = set()

    @property
    def result(self) -> ResultFolder:
        """The result that is being written."""
        return ResultFolder(self.output.path, self.dataset, self.run)

    @property
    def _waiting(self) -> WaitingCases:
        return WaitingCases(self.output.waiting, self.result)

    def _earlier_result(self, run: RunRecord) -> ResultFolder:
        """Open the folder as that of its stored run. A damaged dataset.json is taken to be this run's."""
        try:
            return ResultFolder(self.output.path, Dataset.read(self.output.path), run)
        except UserError:
            return ResultFolder(self.output.path, self.dataset, run)

    def _continue_earlier_run(self) -> None:
        """Keep the id of a run that has this run's identity. Up to format 3, the id was a hash of the code too."""
        earlier = self.earlier_run
        if earlier and run_identity(earlier, self._earlier_result(earlier).dataset) == self.run.id:
            self.run = self.run.model_copy(update={"id": earlier.id})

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
            self._continue_earlier_run()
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
            self._other_scans = {
                case: digest(record.inputs.model_dump())
                for case in cases
                if (record := earlier[case].record) and is_other_scan(record, cases[case])
            }
            self._earlier_images = {
                case: record.images
                for case in cases
                if (record := earlier[case].record) and keeps_identity(record, cases[case], self.run)
            }
            self._has_lost_records = any(state.is_ours and not state.record for state in earlier.values())
            self._must_wait = self._holds_cases_of_another_run()
            waiting = self._find_waiting(cases, unreadable)
            if not self._must_wait and not any(state.record for state in earlier.values()):
                self._begin()

        todo = []
        for case in inputs:
            record = earlier[case].record
            is_done = record and record.run == self.run.id and earlier[case].whole and case not in superseded
            is_better_known = record and cases[case].provenance not in (record.provenance, Provenance.UNKNOWN)
            if case not in waiting and (self.overwrite or not is_done or is_better_known):
                todo.append(case)
        self._announce(earlier, todo)
        return todo

    def _find_waiting(self, cases: Mapping[str, CaseRecord], unreadable: Collection[str]) -> set[str]:
        """Return the cases that an earlier call has finished and left waiting, and discard those that are outdated."""
        waiting = self._waiting
        waiting.discard_other_runs()
        found = set()
        for case in [*cases, *unreadable]:
            record = waiting.record(case)
            if (
                record
                and case in cases
                and (record.inputs, record.provenance) == (cases[case].inputs, cases[case].provenance)
            ):
                found.add(case)
            else:
                waiting.discard(case)
        return found

    def _holds_cases_of_another_run(self) -> bool:
        is_other = self.earlier_run is not None and self.earlier_run.id != self.run.id
        return is_other and bool(Layout(self.output.path, self.dataset).started_cases())

    def _refuse_conflicts(self, earlier: Mapping[str, EarlierCase], inputs: Mapping[str, CaseInputs]) -> None:
        folder = self.output.path
        records = {case: state.record for case, state in earlier.items() if state.record}
        if self.earlier_run is None and any(record.run != self.run.id for record in records.values()):
            raise UserError(f"{folder} holds results of another run, whose {RUN_FILE} is damaged or gone. {_OVERWRITE}")
        changed = self.earlier_run and difference(self.earlier_run, self.run)
        if changed and self._holds_cases_of_another_run():
            raise UserError(f"{folder} was made with {changed}. {_OVERWRITE}")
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
        if outdated := [case for case in todo if self._has_other_revision(earlier[case])]:
            logger.warning(
                "%d case(s) were made by another release of nnunet-unc with other numbers, so they are done again.",
                len(outdated),
            )

    def _has_other_revision(self, state: EarlierCase) -> bool:
        return not self.overwrite and state.record is not None and state.record.revision != self.run.revision

    def _begin(self) -> None:
        """Make the folder this run's. The tables stay for as long as all their rows hold."""
        if self._has_begun:
            return
        stored = self._stored_run()
        self._adopt_superseded()
        if stored is None or stored.id != self.run.id:
            self.output.remove("tables", formerly=TABLE_FILES)
            self._write_run(self.result)
        elif stored.superseded.items() >= self.run.superseded.items() and not self._has_lost_records:
            self._write_run(self.result)
        else:
            self._write_run_and_tables(self.result)
        self._has_begun = True

    def _supersede_in_earlier_run(self) -> None:
        """While the new cases wait, the earlier result of another scan must not pass for the scan that has its name."""
        stored = self._stored_run() if self._other_scans else None
        if stored and stored.id != self.run.id and not stored.superseded.items() >= self._other_scans.items():
            updated = stored.model_copy(update={"superseded": stored.superseded | self._other_scans, "format": FORMAT})
            self._write_run_and_tables(self._earlier_result(updated))

    def _adopt_superseded(self) -> None:
        """Take over from run.json which cases other processes of this run have found superseded."""
        stored = self._stored_run()
        on_record = stored.superseded if stored and stored.id == self.run.id else {}
        superseded = {case: inputs for case, inputs in on_record.items() if case not in self._planned}
        superseded |= {case: inputs for case, inputs in self.run.superseded.items() if case in self._planned}
        self.run = self.run.model_copy(update={"superseded": superseded})

    def _write_run(self, result: ResultFolder) -> None:
        content = {"dataset.json": result.dataset.description, "plans.json": result.dataset.plans}
        content[RUN_FILE] = result.run.model_dump()
        self.output.write_note(self.output.note | {key: getattr(result.run, key) for key in PRIVATE_FIELDS})
        with self.output.staging() as stage:
            for name, data in content.items():
                if data is not None:
                    (stage / name).write_bytes(to_json(data))
            is_damaged = (self.output.path / RUN_FILE).is_file() and self._stored_run() is None
            damaged = [RUN_FILE] if is_damaged else []
            self.output.commit("run", stage, checksums_of(stage), formerly=_RUN_FILES, damaged=damaged)

    def _write_run_and_tables(self, result: ResultFolder) -> RunSummary:
        """Write the tables and run.json from the cases of `result` that are finished, and return their summary.

        The tables come first, so a case that run.json calls superseded has no rows.
        """
        summary = RunSummary.of(result)
        self.output.publish(summary.table_files(), "tables", formerly=TABLE_FILES)
        self._write_run(ResultFolder(result.folder, result.dataset, result.run.model_copy(update=summary.run_fields())))
        return summary

    @contextmanager
    def staging(self) -> Iterator[Layout]:
        """Yield the layout of a hidden folder, in which one case's files are written for `commit`."""
        with self.output.staging() as stage:
            (stage / "members").mkdir()
            yield Layout(stage, self.dataset)

    def commit(self, case: str, stage: Layout, record: CaseRecord) -> None:
        """Complete a case's staged files with its record, and move them into the folder or leave them to wait."""
        checksums = checksums_of(stage.folder)
        if clash := checksums.keys() & set(_RUN_FILES):
            raise UserError(f"The case {case!r} would write over {self.output.path / clash.pop()}. Rename the case.")
        first = stage.name_of(stage.members_path(case))
        checksums = {first: checksums[first], **checksums}
        of_run = {"run": self.run.id, "code": self.run.code, "revision": self.run.revision}
        record = record.model_copy(update={**of_run, "files": list(checksums), "checksums": checksums})
        if case in self._earlier_images:
            record = record.model_copy(update={"images": self._earlier_images[case]})
        stage.record_path(case).write_bytes(json.dumps(record.model_dump(), separators=(",", ":")).encode())
        with self.output.lock:
            if self._must_wait:
                self._protect_user_mask(case, self._inspect(case), record.inputs)
                self._waiting.add(case, stage)
                self._supersede_in_earlier_run()
            else:
                self._move_in(case, stage, record)

    def _move_in(self, case: str, stage: Layout, record: CaseRecord) -> None:
        """Move a case's files into the folder, and its record last. A mask that the user edited stays."""
        checksums = record.checksums | {stage.name_of(stage.record_path(case)): sha256(stage.record_path(case))}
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
            keep_earlier=self._has_other_revision(earlier),
        )

    def finish(self, runner: CaseRunner) -> bool:
        """Move in the cases that wait, and write the tables and run.json from all that any process has finished.

        If none of the runner's cases has failed, those of the earlier run that this one does not have are removed.

        Returns:
            Whether the folder now holds this run. If not, it still holds the whole of an earlier one.
        """
        with self.output.lock:
            self.earlier_run = self._stored_run()
            waiting = self._waiting
            ready = [case for case in self.run.cases if waiting.record(case)]
            earlier = self.earlier_run
            if earlier and self._holds_cases_of_another_run() and not self._can_replace(earlier, ready):
                return False
            for case in ready:
                with runner.recording(case):
                    layout = waiting.layout(case)
                    self._move_in(case, layout, CaseRecord.read(layout.record_path(case), self.run))
                    waiting.discard(case)
            self._adopt_superseded()
            summary = self._write_run_and_tables(self.result)
            if not runner.failures:
                for case in self._dropped_cases():
                    self._remove(case, self.result.layout)
        for warning in summary.warnings():
            logger.warning("%s", warning)
        return True

    def _can_replace(self, earlier: RunRecord, ready: Collection[str]) -> bool:
        """Say whether each case that is finished in the earlier run, and belongs to this one too, has a successor."""
        finished = self._earlier_result(earlier).finished_records(sorted(set(self.run.cases) - set(ready)))
        lacking = [case for case, _ in finished]
        if ready and lacking:
            logger.warning(
                "%s keeps its earlier result until %d more case(s) are made anew (%s). The %d that are done wait, and "
                "the same command continues from them.",
                self.output.path,
                len(lacking),
                name_some(lacking),
                len(ready),
            )
        return bool(ready) and not lacking

    def _remove(self, case: str, layout: Layout) -> None:
        state = self._inspect(case)
        names = [layout.name_of(layout.members_path(case)), layout.name_of(layout.record_path(case))]
        if not state.user_mask:
            self.output.remove(case_group(case), formerly=[*(state.record.files if state.record else []), *names])
