"""The commands in random order, with edits, truncations and kills in between. Whatever happens, nothing is lost.

An interrupted command leaves this behind:

- A new file is whole, and a case that can be read has all its files from one run.
- A case that could be read, and whose inputs are unchanged, can still be read, and keeps its rows in the tables. The
  exception is a run with other settings, from when every case has a complete successor until the last is moved in.
- The rows of a table describe the cases that are there.
- A page is still there. It is the earlier one or the new one, and has its pictures.
"""

import itertools
import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import fakes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test
from random_use import EXAMPLES, before_each_change, page_data, paint, run_and_kill, visible

import nnunet_unc

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the kills need fork")
SHAPE, CASES = (8, 16, 16), "ab"
COMMANDS = ("predict", "combine", "apply", "review", "triage", "export", "correct-bias")
RESULTS = COMMANDS[:3]
PAGES = {"review": "review.html", "triage": "triage.html"}
TABLES = ("cases.csv", "lesions.csv", "candidates.csv")
USER_NAMES = ("notes.txt", "cases.csv", "review.html", "triage.csv", "pictures/0.png", "entropy/mine.txt")


def write_inputs(folder, version):
    """The second version corrects the header of one case, and the third has other voxels for it."""
    for number, case in enumerate(CASES):
        changed = version if case == "a" else 0
        affine = np.diag([1, 1, 2 if changed == 1 else 1, 1])
        members = fakes.blobs(2, SHAPE, seed=number + 5 * (changed == 2), offset=-2)
        fakes.save(folder / f"images/{case}_0000.nii.gz", 100 + 50 * members[0] + fakes.noise(SHAPE), affine)
        fakes.make_members(folder, {case: members}, affine=affine)
    nnunet_unc.combine([folder / "m0", folder / "m1"], folder / "result", overwrite=True)


def run(command, option, inputs, output, ensemble=None, overwrite=False):
    choices = {"lesions": nnunet_unc.LesionOptions(0.4), "maps": ["probability"]} if option else {}
    note = "other" if option else None
    if command == "predict":
        nnunet_unc.predict(ensemble, inputs / "images", output, overwrite=overwrite, **choices)
    elif command == "combine":
        nnunet_unc.combine([inputs / "m0", inputs / "m1"], output, overwrite=overwrite, **choices)
    elif command == "apply":
        nnunet_unc.apply(inputs / "result", output, threshold=0.4 if option else 0.6, overwrite=overwrite)
    elif command == "review":
        nnunet_unc.write_review(inputs / "result", inputs / "images", output, note=note)
    elif command == "triage":
        nnunet_unc.triage(inputs / "result", output, images=inputs / "images", note=note)
    elif command == "export":
        nnunet_unc.export(inputs / "result", output, format="slicer", max_doubtful=1 if option else None)
    else:
        nnunet_unc.correct_bias(inputs / "images", output, levels=1, iterations=2 if option else 1)


def without_date(name, content):
    return re.sub(rb"\d{4}-\d\d-\d\d", b"", content) if name == "triage.html" else content


def content(folder, name):
    return without_date(name, fakes.content(folder / name))


def is_of(case, name):
    return Path(name).name.startswith(f"{case}.")


def rows_of(case, table):
    return [row for row in table.splitlines() if row.startswith(f"{case},".encode())]


def readable_cases(folder):
    """The cases whose mask and probability `open_result` gives. Without run.json, it would see only plain masks."""
    readable = set()
    for name in CASES if (folder / "run.json").exists() else ():
        with suppress(nnunet_unc.UserError):
            case = nnunet_unc.open_result(folder).case(name)
            assert case.mask.shape == case.probability().shape
            readable.add(name)
    return readable


def missing_pictures(files):
    names = re.findall(r'"([0-9a-f]{20})"', json.dumps(page_data(files["review.html"])))
    assert names
    return {f"pictures/{name}.js" for name in names} - files.keys()


@dataclass(frozen=True)
class Moment:
    """A folder's visible `files`, its `readable` cases, and the undisturbed output that each case's record is from."""

    files: dict
    readable: set
    origins: dict


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("inputs") for _ in range(3)]
    for version, folder in enumerate(folders):
        write_inputs(folder, version)
    return folders


@pytest.mark.slow
def test_nothing_is_lost_in_random_use(inputs, tmp_path):
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model"), mirror=False, precision="fp32", device="cpu")
    original_inputs, undisturbed, seen = [visible(folder) for folder in inputs], {}, set()

    def expected(command, option, version):
        """What the command makes in an empty folder."""
        if (key := (command, option, version)) not in undisturbed:
            run(command, option, inputs[version], folder := tmp_path / "-".join(map(str, key)) / "out", ensemble)
            undisturbed[key] = {name: without_date(name, data) for name, data in fakes.contents(folder).items()}
        return undisturbed[key]

    class Folder(RuleBasedStateMachine):
        @initialize(command=st.sampled_from([*RESULTS, *COMMANDS]))
        def start(self, command):
            self.command, self.option, self.version = command, False, 0
            self.folder = Path(tempfile.mkdtemp(dir=tmp_path), "out")
            self.user_files, self.edited_masks, self.edits = {}, {}, 0
            self.touched = set()  # the files that the user has changed since the command last finished
            self.tried = [expected(command, False, 0)]
            self.run(overwrite=False)

        def choose(self, number):
            names = sorted(name for name in visible(self.folder) if not name.startswith("set_aside"))
            assume(names)
            return names[number % len(names)]

        def forget(self, name):
            """The user destroys what is there under this name."""
            content = (self.folder / name).read_bytes() if (self.folder / name).exists() else None
            self.user_files.pop(content, None)
            self.edited_masks.pop(name, None)
            self.touched.add(name)

        def save(self, name, content):
            self.forget(name)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(content)
            self.user_files[content] = name

        @rule(case=st.sampled_from(CASES))
        def edit_a_mask(self, case):
            self.edits += 1
            if self.command in RESULTS:
                name, mask = f"{case}.nii.gz", (fakes.noise(SHAPE, 100 + self.edits) > 1).astype(np.uint8)
                drawn = fakes.save(self.folder.with_name("drawn.nii.gz"), mask)
            elif (name := f"{case}.seg.nrrd") in visible(self.folder).keys() - self.touched:
                drawn = paint(self.folder / name, (0, 0, self.edits), self.folder.with_name("drawn.seg.nrrd"))
            else:
                return
            self.save(name, drawn.read_bytes())
            self.edited_masks[name] = drawn.read_bytes()

        @rule(name=st.sampled_from(USER_NAMES))
        def write_a_file(self, name):
            self.edits += 1
            self.save(name, f"the user's words, number {self.edits}".encode())

        @rule(number=st.integers(0, 40), delete=st.booleans())
        def damage_a_file(self, number, delete):
            """A map of `apply` is cut in place too, which would reach the inputs if it were a link."""
            path = self.folder / (name := self.choose(number))
            self.forget(name)
            if delete:
                path.unlink()
            else:
                os.truncate(path, path.stat().st_size // 2)
            seen.add("damaged")

        @rule(version=st.integers(0, 2))
        def change_the_inputs(self, version):
            self.version = version

        @rule(other=st.sampled_from(COMMANDS))
        def run_another_command(self, other):
            before = visible(self.folder)
            if other != self.command:
                with pytest.raises(nnunet_unc.UserError, match="did not make"):
                    run(other, False, inputs[self.version], self.folder, ensemble, overwrite=True)
            assert visible(self.folder) == before

        @rule(option=st.booleans(), overwrite=st.booleans(), operations=st.integers(0, 60))
        def kill_the_command(self, option, overwrite, operations):
            before, counter = self.prepare(option), itertools.count()
            if run_and_kill(lambda: self.run(overwrite), lambda: next(counter) == operations):
                seen.add("killed")
            self.check_interrupted(before)

        def watch_the_command(self, option):
            """Check every state that a kill could leave, in one run."""
            before, states = self.prepare(option), []

            def keep_if_new():
                state = visible(self.folder), self.waiting_records()
                if state not in states[-1:]:
                    states.append(state)
                    self.check_interrupted(before)

            with before_each_change(keep_if_new):
                self.run(overwrite=True)

        def prepare(self, option):
            self.option = option
            self.successors = expected(self.command, option, self.version)
            self.tried.append(self.successors)
            return self.now()

        def run(self, overwrite):
            run(self.command, self.option, inputs[self.version], self.folder, ensemble, overwrite)

        def now(self):
            files, origins = visible(self.folder), {}
            if self.command not in RESULTS:
                return Moment(files, set(), {})
            for case in CASES:
                if (name := f"members/{case}.json") in files and name not in self.touched:
                    record = content(self.folder, name)
                    origins[case] = next(output for output in self.tried if output[name] == record)
            damaged = self.touched - self.edited_masks.keys()
            whole = {case for case in CASES if not any(is_of(case, name) for name in damaged)}
            return Moment(files, readable_cases(self.folder) & whole, origins)

        def waiting_records(self):
            return {fakes.content(path) for path in self.folder.glob(".nnunet-unc/waiting/*/*/members/*.json")}

        def check_interrupted(self, before):
            after = self.now()
            in_between = ("run.json", *TABLES) if self.command in RESULTS else ()
            for name in after.files.keys() & self.successors.keys() - set(in_between):
                if after.files[name] != before.files.get(name):
                    assert content(self.folder, name) == self.successors[name], "a new file is whole"
            if self.command in RESULTS:
                self.check_cases(before, after)
                self.check_tables(before, after)
            elif self.command in PAGES:
                self.check_page(before, after)
            else:
                gone = before.files.keys() - self.touched - after.files.keys()
                assert all(is_of("a", name) and self.exported_other_scan(before) for name in gone), "no case has gone"
            self.the_users_work_is_there()

        def exported_other_scan(self, moment):
            """Whether the folder had no export of the present scan of case a, by the tags of its segments."""
            if self.command != "export":
                return False
            tag = re.search(rb"nnunet-unc.origin:[^|]*", self.successors["a.seg.nrrd"])[0]
            return tag not in moment.files.get("a.seg.nrrd", b"")

        def differs(self, origin, case, key):
            """Whether a case's successor is of another "run", or has other "inputs", than that in `origin`."""
            earlier, later = (json.loads(output[f"members/{case}.json"]) for output in (origin, self.successors))
            return earlier[key] != later[key]

        def is_moving_in(self, before, after):
            """Whether a run with other settings has a complete successor for every case, in place or waiting."""
            records = self.waiting_records() | {
                origin[f"members/{case}.json"] for case, origin in after.origins.items()
            }
            is_other_run = any(self.differs(before.origins[case], case, "run") for case in before.readable)
            return is_other_run and all(self.successors[f"members/{case}.json"] in records for case in CASES)

        def check_cases(self, before, after):
            for case in after.readable:
                for name in after.origins[case].keys() - self.touched:
                    assert not is_of(case, name) or content(self.folder, name) == after.origins[case][name], "no mix"
            for case in before.readable - after.readable:
                if self.differs(before.origins[case], case, "inputs"):
                    seen.add("superseded")
                else:
                    assert self.is_moving_in(before, after), f"{case} can still be read"
                    seen.add("moving in")
            if self.waiting_records() and after.readable == before.readable == set(CASES):
                seen.add("waiting")

        def check_tables(self, before, after):
            for name, case in itertools.product(set(TABLES) - self.touched, after.origins):
                rows, earlier_rows = (rows_of(case, moment.files.get(name, b"")) for moment in (after, before))
                assert rows in ([], rows_of(case, after.origins[case][name])), f"the rows of {case} hold"
                if case not in before.readable:
                    continue
                if not self.differs(before.origins[case], case, "inputs") and not self.is_moving_in(before, after):
                    assert rows or not earlier_rows, f"the rows of {case} stay"
                if rows and len(after.readable) == 1 and name == "cases.csv" and after.files[name].count(b"\n") == 2:
                    seen.add("tables of the remaining cases")

        def check_page(self, before, after):
            if any(name == PAGES[self.command] or name.endswith(".js") for name in self.touched):
                return
            assert PAGES[self.command] in after.files, "the page stays"
            assert self.command != "review" or not missing_pictures(after.files), "the page has its pictures"
            seen.add("page stayed")

        @rule(change_option=st.sampled_from([False, False, True]), overwrite=st.booleans())
        def run_the_command(self, change_option, overwrite):
            before = self.prepare(self.option ^ change_option)
            try:
                self.run(overwrite)
            except nnunet_unc.UserError as error:
                assert visible(self.folder) == before.files, "a command that refuses changes nothing"
                assert self.command in RESULTS or self.command == "correct-bias", error
                assert "was edited" in str(error) or "was made with" in str(error) or not overwrite
                seen.add("refused")
                return
            except nnunet_unc.CasesFailedError as error:
                assert error.failures.keys() == {"a"} and "a.seg.nrrd" in self.edited_masks, error
                assert self.exported_other_scan(before), error
            else:
                assert not ("a.seg.nrrd" in self.edited_masks and self.exported_other_scan(before))
            names = {name for name in visible(self.folder) if not name.startswith("set_aside/")}
            assert names - set(USER_NAMES) <= set(self.successors), "nothing stale is left"
            kept = set(self.edited_masks)
            if self.command == "export":  # the points stay with the segmentation that they were exported for
                kept |= {name.replace(".seg.nrrd", ".mrk.json") for name in kept}
            for name in self.successors.keys() - kept - {".nnunet-unc.json"}:
                assert content(self.folder, name) == self.successors[name], f"{name} is as in an undisturbed run"
            assert not self.waiting_records(), "nothing is left waiting"
            assert self.command not in RESULTS or len(readable_cases(self.folder)) >= len(CASES) - len(kept)
            self.touched &= kept
            seen.add("kept an edit" if self.edited_masks else "finished")

        @invariant()
        def the_users_work_is_there(self):
            files = visible(self.folder)
            assert set(self.user_files) <= set(files.values())
            assert self.edited_masks.items() <= files.items()

        def teardown(self):
            if hasattr(self, "folder"):
                self.run_the_command(change_option=False, overwrite=False)
                self.the_users_work_is_there()
                shutil.rmtree(self.folder.parent)

    for command in ("predict", "combine", "review", "triage", "export"):  # a small budget may not chance upon these
        state = Folder()
        state.start(command=command)
        state.change_the_inputs(version=2)
        state.watch_the_command(option=command == "predict")
        if command == "combine":
            state.watch_the_command(option=True)
        state.edit_a_mask(case="a")
        state.run_the_command(change_option=False, overwrite=False)
        state.change_the_inputs(version=0)
        state.teardown()

    budget = {"max_examples": EXAMPLES, "stateful_step_count": 12}
    run_state_machine_as_test(
        Folder, settings=settings(**budget, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    )
    assert [visible(folder) for folder in inputs] == original_inputs
    assert seen == {
        *("damaged", "killed", "refused", "finished", "kept an edit", "page stayed"),
        *("waiting", "moving in", "superseded", "tables of the remaining cases"),
    }


def test_a_review_page_keeps_its_pictures_until_it_is_replaced(inputs, tmp_path):
    run("review", False, inputs[0], tmp_path)
    missing = set()
    with before_each_change(lambda: missing.update(missing_pictures(visible(tmp_path)))):
        run("review", False, inputs[2], tmp_path)
    assert not missing


@pytest.mark.parametrize("has_record", [True, False])
def test_a_table_never_describes_the_earlier_scan_of_a_case(inputs, tmp_path, has_record):
    run("combine", False, inputs[0], tmp_path)
    if not has_record:
        (tmp_path / "members/a.json").unlink()
    earlier = visible(tmp_path)

    def replace():
        run("combine", False, inputs[2], tmp_path, overwrite=True)

    if has_record:
        run_and_kill(replace, lambda: (tmp_path / "run.json").read_bytes() != earlier["run.json"])
    run_and_kill(replace, lambda: "a" in readable_cases(tmp_path))
    assert rows_of("a", visible(tmp_path).get("cases.csv", b"")) != rows_of("a", earlier["cases.csv"])
