"""Writing the result folder so that a kill at any moment, or a second writer, loses nothing."""

import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import atomic, digest, require_unused, write_json
from nnunet_unc.io.nnunet import Dataset
from nnunet_unc.io.tables import to_csv
from nnunet_unc.results.folder import FORMAT, GENEROUS, NUMBERED_MAPS, ResultFolder, file_name, read_run
from nnunet_unc.uncertainty.prediction import MAPS

_OVERWRITE = "Choose another output folder, or pass --overwrite to replace it."
_TABLES = {"lesions": "lesion", "candidates": "candidate", "cases": None}  # and the column with their numbers
_CASES_AT_ONCE = 25
_PACKAGES = ("nnunet-unc", "nnunetv2", "torch", "numpy", "SimpleITK")


def describe_run(
    command: str,
    dataset: Dataset,
    settings: Mapping[str, Any],
    members: Sequence[Mapping[str, Any]],
    ensemble: str,
    cases: Collection[str],
    **details: Any,
) -> dict[str, Any]:
    """The content of run.json. `ensemble` is a hash of all that defines the members, wherever their files lie."""
    identity = {"command": command, "settings": dict(settings), "ensemble": ensemble}
    return {
        "format": FORMAT,
        "id": digest([identity, repr(dataset.labels), dataset.ending]),
        **identity,
        "versions": {package: version(package) for package in _PACKAGES},
        "members": list(members),
        "cases": sorted(cases),
        **details,
    }


def check_output(folder: Path, command: str) -> None:
    """Refuse a folder that is not ours."""
    if (folder / "run.json").is_file():
        read_run(folder)
    else:
        require_unused(folder, command)


class ResultWriter(ResultFolder):
    def earlier_run(self) -> dict[str, Any]:
        """The run.json of this same run, if the folder has one from an earlier start or from another part."""
        run = read_run(self.folder) if (self.folder / "run.json").is_file() else {}
        return run if run.get("id") == self.run["id"] else {}

    def note(self, **details: Any) -> None:
        """Add to run.json."""
        self.run |= details
        write_json(self.folder / "run.json", self.run)

    def claim(self, inputs: Mapping[str, Any], *, overwrite: bool) -> list[str]:
        """Take the folder for this run and return the cases that are left to do.

        `inputs` maps the cases of this process to the checksums of their input files.
        """
        if len({file_name(label).casefold() for label in self.dataset.labels.names}) < len(self.dataset.labels.names):
            raise UserError("Two labels in dataset.json differ only in case, so their folders would mix. Rename one.")
        check_output(self.folder, self.run["command"])
        if (self.folder / "run.json").is_file():
            self._clear_conflicts(inputs, overwrite=overwrite)
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self.folder / "run.json", self.run)
        write_json(self.folder / "dataset.json", self.dataset.description)
        if self.dataset.plans is None:
            (self.folder / "plans.json").unlink(missing_ok=True)
        else:
            write_json(self.folder / "plans.json", self.dataset.plans)
        todo = [case for case in inputs if self.record(case) is None]
        for name in _TABLES if todo else ():  # they would look complete until `finish`
            (self.folder / f"{name}.csv").unlink(missing_ok=True)
        return todo

    def _clear_conflicts(self, inputs: Mapping[str, Any], *, overwrite: bool) -> None:
        run = read_run(self.folder)
        described = (self.folder / "dataset.json").is_file()  # not if the first run was killed at once
        earlier = ResultFolder(self.folder, Dataset.read(self.folder) if described else self.dataset, run)
        started = earlier.started()
        if run["id"] != self.run["id"]:
            conflicts, cause = started, f"was made with {_difference(run, self.run)}"
        else:
            foreign = [case for case in started if case not in self.run["cases"]]
            changed = [case for case in inputs if (old := earlier.record(case)) and old["inputs"] != inputs[case]]
            conflicts = foreign + changed
            cause = f"holds results for other input files ({', '.join(conflicts[:5])})"
        if conflicts and not overwrite:
            raise UserError(f"{self.folder} {cause}. {_OVERWRITE}")
        for case in {*conflicts, *(case for case in inputs if case in started)} if overwrite else ():
            _remove_case(earlier, case)

    @contextmanager
    def staging(self, case: str, record: dict[str, Any]) -> Iterator[ResultFolder]:
        """Yield a hidden result folder to write one case to. Its files then move into place, and `record` last."""
        stage = ResultFolder(self.folder / f".partial-{digest(case)[:16]}", self.dataset, self.run)
        shutil.rmtree(stage.folder, ignore_errors=True)
        stage.members_path(case).parent.mkdir(parents=True)
        try:
            yield stage
            first, last = stage.members_path(case), stage.mask_path(case)
            files = [path for path in stage.folder.rglob("*") if path.is_file()]
            names = [p.relative_to(stage.folder) for p in sorted(files, key=lambda p: (p != first, p == last, p))]
            if clash := {name.as_posix() for name in names} & {"run.json", "dataset.json", "plans.json"}:
                raise UserError(f"The case {case!r} would write over {self.folder / clash.pop()}. Rename the case.")
            self.record_path(case).unlink(missing_ok=True)
            for name in names:
                (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
                (stage.folder / name).replace(self.folder / name)
            write_json(
                self.record_path(case), {**record, "run": self.run["id"], "files": [n.as_posix() for n in names]}
            )
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)

    def finish(self) -> None:
        """Write what spans the cases. Repeats if another process finished a case meanwhile, so the last is complete."""
        written: list[str] = []
        while written != (cases := self.cases()):
            timings, used = {}, {"device": set[str](), "precision": set[str]()}
            with ExitStack() as stack:
                paths = {name: stack.enter_context(atomic(self.folder / f"{name}.csv")) for name in _TABLES}
                files = {name: stack.enter_context(path.open("wb")) for name, path in paths.items()}
                for start in range(0, len(cases), _CASES_AT_ONCE):
                    batch = cases[start : start + _CASES_AT_ONCE]
                    # Another process may be replacing a case, which then has no record.
                    records = {case: record for case in batch if (record := self.record(case))}
                    for case, record in records.items():
                        timings[case] = record["seconds"]
                        for key in used.keys() & record.keys():
                            used[key].add(record[key])
                    for name, file in files.items() if records else ():
                        file.write(to_csv(_rows(records, name), header=not file.tell()))
            self.note(**{key: " and ".join(sorted(values)) for key, values in used.items() if values}, timings=timings)
            written = cases


def _rows(records: Mapping[str, Mapping[str, Any]], name: str) -> pd.DataFrame:
    numbers = _TABLES[name]
    columns, rows = dict.fromkeys(["case", "label", *([numbers] if numbers else [])]), []
    for case, record in records.items():
        for label, tables in record["tables"].items():
            columns |= dict.fromkeys(table := tables[name])
            for number, values in enumerate(zip(*table.values(), strict=True), 1):
                rows.append({"case": case, "label": label, numbers: number, **dict(zip(table, values, strict=True))})
    return pd.DataFrame(rows, columns=list(columns))


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    if old["command"] != new["command"]:
        return f"`{old['command']}`"
    changed = [
        "another calibration" if key == "calibration" else f"{key} {old['settings'].get(key)} (now {value})"
        for key, value in new["settings"].items()
        if old["settings"].get(key) != value
    ]
    return ", ".join(changed) or "other models"


def _remove_case(result: ResultFolder, case: str) -> None:
    """Paths come from the layout, never from a record: a folder from elsewhere must not choose what is deleted."""
    result.record_path(case).unlink(missing_ok=True)
    maps = [
        result.map_path(kind, label, case)
        for kind in (*MAPS, *NUMBERED_MAPS, GENEROUS)
        for label in result.dataset.labels.names
    ]
    for path in [result.mask_path(case), *maps]:
        if path.parent.resolve().is_relative_to(result.folder.resolve()):
            for file in [path, *result.format.sidecars(path)]:
                file.unlink(missing_ok=True)
    if result.run["settings"].get("save_probabilities"):
        for ending in (".npz", ".pkl"):
            (result.folder / f"{case}{ending}").unlink(missing_ok=True)
    result.members_path(case).unlink(missing_ok=True)
    for path in maps:
        for folder in path.relative_to(result.folder).parents[:-1]:
            with suppress(OSError):
                (result.folder / folder).rmdir()
