"""The commands in random order, with edits, truncations and kills in between. Whatever happens, nothing is lost."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

import fakes
import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import nnunet_unc

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the kills need fork")
SHAPE, CASES, KILLED = (8, 16, 16), "ab", 9
COMMANDS = ("predict", "combine", "apply", "review", "correct-bias")
RESULTS = COMMANDS[:3]


def write_inputs(folder, version):
    """The second version corrects the header of one case, and the third has other voxels for it."""
    for number, case in enumerate(CASES):
        changed = version if case == "a" else 0
        affine = np.diag([1, 1, 2 if changed == 1 else 1, 1])
        members = fakes.blobs(2, SHAPE, seed=number + 5 * (changed == 2), offset=-2)
        fakes.save(folder / f"images/{case}_0000.nii.gz", 100 + 50 * members[0] + fakes.noise(SHAPE), affine)
        fakes.make_members(folder, {case: members}, affine=affine)
    nnunet_unc.combine([folder / "m0", folder / "m1"], folder / "result", overwrite=True)


def run(command, option, inputs, output, ensemble, overwrite=False):
    choices = {"lesions": nnunet_unc.LesionOptions(0.4), "maps": ["probability"]} if option else {}
    if command == "predict":
        nnunet_unc.predict(ensemble, inputs / "images", output, overwrite=overwrite, **choices)
    elif command == "combine":
        nnunet_unc.combine([inputs / "m0", inputs / "m1"], output, overwrite=overwrite, **choices)
    elif command == "apply":
        nnunet_unc.apply(inputs / "result", output, threshold=0.4 if option else 0.6, overwrite=overwrite)
    elif command == "review":
        nnunet_unc.write_review(inputs / "result", inputs / "images", output, note="other" if option else None)
    else:
        nnunet_unc.correct_bias(inputs / "images", output, levels=1, iterations=2 if option else 1)


def visible(folder):
    """The bytes of the files that a user sees, by name."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if "/." not in f"/{name}"}


def run_and_kill(job, operations):
    """Run `job` in a child that dies, with no clean-up, just before it renames or deletes one file more."""
    if (child := os.fork()) == 0:
        left, lock = [operations], threading.Lock()

        def counted(function):
            def call(*arguments, **options):
                with lock:
                    left[0] -= 1
                    if left[0] < 0:
                        os._exit(KILLED)
                    return function(*arguments, **options)

            return call

        try:
            os.replace, os.rename, os.unlink = map(counted, (os.replace, os.rename, os.unlink))
            job()
        finally:
            os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == KILLED


def test_nothing_is_lost_in_random_use(tmp_path):
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model"), mirror=False, precision="fp32", device="cpu")
    inputs = [tmp_path / f"inputs{version}" for version in range(3)]
    for version, folder in enumerate(inputs):
        write_inputs(folder, version)
    original_inputs, undisturbed, seen = [visible(folder) for folder in inputs], {}, set()

    def expected(command, option, version):
        """What the command makes in an empty folder."""
        if (key := (command, option, version)) not in undisturbed:
            run(command, option, inputs[version], folder := tmp_path / "-".join(map(str, key)), ensemble)
            undisturbed[key] = fakes.contents(folder)
        return undisturbed[key]

    class Folder(RuleBasedStateMachine):
        @initialize(command=st.sampled_from([*RESULTS, *COMMANDS]))
        def start(self, command):
            self.command, self.option, self.version = command, False, 0
            self.folder = Path(tempfile.mkdtemp(dir=tmp_path), "out")
            self.user_files, self.edited_masks, self.edits = {}, {}, 0
            run(command, False, inputs[0], self.folder, ensemble)

        def choose(self, number):
            names = sorted(name for name in visible(self.folder) if not name.startswith("set_aside"))
            assume(names)
            return names[number % len(names)]

        def forget(self, name):
            """The user destroys what is there under this name."""
            content = (self.folder / name).read_bytes() if (self.folder / name).exists() else None
            self.user_files.pop(content, None)
            self.edited_masks.pop(name, None)

        def save(self, name, content):
            self.forget(name)
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_bytes(content)
            self.user_files[content] = name

        @rule(case=st.sampled_from(CASES))
        def edit_a_mask(self, case):
            if self.command in RESULTS:
                self.edits += 1
                mask = (fakes.noise(SHAPE, 100 + self.edits) > 1).astype(np.uint8)
                content = fakes.save(self.folder.with_name("drawn.nii.gz"), mask).read_bytes()
                self.save(f"{case}.nii.gz", content)
                self.edited_masks[f"{case}.nii.gz"] = content

        @rule(name=st.sampled_from(["notes.txt", "cases.csv", "review.html", "pictures/0.png", "entropy/mine.txt"]))
        def write_a_file(self, name):
            self.edits += 1
            self.save(name, f"the user's words, number {self.edits}".encode())

        @rule(number=st.integers(0, 40), delete=st.booleans())
        def damage_a_file(self, number, delete):
            path = self.folder / (name := self.choose(number))
            self.forget(name)
            content = path.read_bytes()
            if delete or not os.access(path, os.W_OK):  # a map that `apply` shares can be replaced, but not written to
                path.unlink()
            if not delete:
                path.write_bytes(content[: len(content) // 2])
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

        @rule(option=st.booleans(), overwrite=st.booleans(), operations=st.integers(0, 45))
        def kill_the_command(self, option, overwrite, operations):
            before = visible(self.folder)
            self.option = option
            if run_and_kill(lambda: self.run(overwrite), operations):
                seen.add("killed")
            successors, after = expected(self.command, option, self.version), visible(self.folder)
            for name in after.keys() & successors.keys():
                if after[name] != before.get(name) and not name.endswith(".json"):
                    assert fakes.content(self.folder / name) == successors[name], "a new file is whole"

        def run(self, overwrite):
            run(self.command, self.option, inputs[self.version], self.folder, ensemble, overwrite)

        @rule(change_option=st.sampled_from([False, False, True]), overwrite=st.booleans())
        def run_the_command(self, change_option, overwrite):
            self.option ^= change_option
            before = visible(self.folder)
            try:
                self.run(overwrite)
            except nnunet_unc.UserError as error:
                assert visible(self.folder) == before, "a command that refuses changes nothing"
                assert "was edited" in str(error) or "was made with" in str(error) or not overwrite
                seen.add("refused")
                return
            successors = expected(self.command, self.option, self.version)
            names = {name for name in visible(self.folder) if not name.startswith("set_aside/")}
            assert names - {"notes.txt", "cases.csv", "review.html", "pictures/0.png", "entropy/mine.txt"} <= set(
                successors
            ), "nothing stale is left"
            for name in successors.keys() - self.edited_masks.keys() - {".nnunet-unc.json"}:
                found, wanted = fakes.content(self.folder / name), successors[name]
                assert found == wanted, f"{name} is as in an undisturbed run"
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

    state = Folder()  # a small budget may not chance upon this
    state.start(command="combine")
    state.edit_a_mask(case="a")
    state.teardown()

    budget = {"max_examples": int(os.environ.get("RANDOM_USE_EXAMPLES", 30)), "stateful_step_count": 12}
    run_state_machine_as_test(
        Folder, settings=settings(**budget, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    )
    assert [visible(folder) for folder in inputs] == original_inputs
    assert seen == {"damaged", "killed", "refused", "finished", "kept an edit"}
