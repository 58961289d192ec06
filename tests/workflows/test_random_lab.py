"""A lab that gives each week's patients the same case names, and offers any week's files to any result.

The test keeps its own record of whom each file is about. Whatever happens, two patients are never confused, and what
does belong to a result is taken.
"""

import itertools
import json
import os
import random
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import fakes
import numpy as np
import pytest
from random_use import EXAMPLES, page_data, paint, visible
from scipy import ndimage

import nnunet_unc
from nnunet_unc.io.images.base import ImageFormat
from nnunet_unc.workflows import report

SHAPE, STEPS = (8, 16, 16), 60
FIRST, SECOND, THIRD = np.s_[1:3, 2:5, 2:5], np.s_[3:5, 9:12, 8:11], np.s_[4:6, 3:6, 10:13]
PATIENTS = {"Ann": [FIRST, SECOND], "Bea": [FIRST, SECOND], "Cem": [THIRD], "Dan": [], "Eve": []}
"""Each patient's lesions. All are on one grid, so only their scans tell Ann from Bea, and Dan from Eve."""
OTHER_NAMES = ("{}.nrrd", "{}.seg (1).nrrd", "{} final.seg.nrrd", "done/{}.seg.nrrd")
ENDING = ".seg.nrrd"


def true_mask(patient):
    mask = np.zeros(SHAPE, np.uint8)
    for lesion in PATIENTS[patient]:
        mask[lesion] = 1
    return mask


def make_model(folder):
    """A network that passes its normalised input on, and finds what is more than 4 deviations above the mean."""

    def pass_on(checkpoint):
        weights = checkpoint["network_weights"]
        for key, value in weights.items():
            value.fill_(value.ndim == 1 and key.endswith("weight"))
        weights["encoder.stages.0.0.convs.0.conv.weight"][0, 0, 1, 1, 1] = 1
        weights["decoder.stages.0.convs.0.conv.weight"][0, 4, 1, 1, 1] = 1
        weights["decoder.seg_layers.0.weight"][1, 0] = 2
        weights["decoder.seg_layers.0.bias"][0] = 8

    for checkpoint in fakes.make_model(folder).glob("*/*.pth"):
        fakes.edit_checkpoint(checkpoint, pass_on)
    return nnunet_unc.Ensemble(folder, mirror=False, precision="fp32", device="cpu")


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Each patient's image, reference and stock predictions, under the patient's own name."""
    root = tmp_path_factory.mktemp("archive")
    for number, patient in enumerate(PATIENTS):
        mask, noise = true_mask(patient), np.random.default_rng(number).random((3, *SHAPE), np.float32)
        fakes.save(root / f"images/{patient}_0000.nii.gz", 100 + 100 * mask + 10 * noise[0])
        fakes.save(root / f"references/{patient}.nii.gz", mask)
        fakes.make_members(root, {patient: 0.8 * mask + 0.02 * noise[1:]})
    return root


def copy_as_cases(source, patients, target):
    """Make `target` hold the files that `source` has of these patients, under the names of their cases."""
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for case, patient in patients.items():
        for path in source.glob(f"{patient}*"):
            shutil.copyfile(path, target / path.name.replace(patient, case))
    return target


def run_stock(archive, patients, inbox):
    """What `nnUNetv2_predict` makes of the inbox with each of two models."""
    members = [copy_as_cases(archive / name, patients, inbox.with_name(name)) for name in ("m0", "m1")]
    for folder in members:
        fakes.describe(folder)
        arguments = {"list_of_lists_or_source_folder": str(inbox)}
        (folder / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    return members


@dataclass(frozen=True)
class Subject:
    """What a file is about. An image has no `mask`."""

    case: str
    patient: str
    mask: bytes | None = field(default=None, repr=False)

    @property
    def voxels(self):
        return np.frombuffer(self.mask, np.uint8).reshape(SHAPE).copy()

    def with_mask(self, voxels):
        return Subject(self.case, self.patient, voxels.astype(np.uint8).tobytes())


@dataclass
class Artefact:
    """A file or a folder, and the test's own record of it.

    Attributes:
        subjects: what it says something about, by the case name under which it does.
        changes: the masks that its decisions or edits lead to, by case name.
        strays: the subject and the new mask of each edit that is saved under another name, by path.
    """

    path: Path
    subjects: dict = field(default_factory=dict)
    changes: dict = field(default_factory=dict)
    strays: dict = field(default_factory=dict)

    def misfits(self, result):
        """The cases that both have, but with another patient or another mask."""
        return {
            case
            for case in self.subjects.keys() & result.subjects.keys()
            if self.subjects[case] not in (result.subjects[case], Subject(case, result.subjects[case].patient))
        }

    def others(self, result):
        """The cases that the result does not have."""
        return self.subjects.keys() - result.subjects.keys()

    @property
    def patients(self):
        return {case: subject.patient for case, subject in self.subjects.items()}


def attempt(command, *arguments, **options):
    """Return the error with which a command refuses, or None."""
    try:
        command(*arguments, **options)
    except (nnunet_unc.UserError, nnunet_unc.CasesFailedError) as error:
        return error
    return None


def names_both(message, file, result, case):
    return any(str(file) in line and str(result.path / f"{case}.nii.gz") in line for line in str(message).splitlines())


class Lab:
    """Each method in `WEIGHTS` is one thing that the lab does, and checks what comes of it."""

    def __init__(self, root, seed, archive, ensemble, drawn, seen, caplog):
        self.root, self.random, self.archive, self.ensemble = root, random.Random(seed), archive, ensemble
        self.drawn, self.seen, self.caplog = drawn, seen, caplog
        self.inbox = Artefact(root / "inbox")
        self.weeks, self.results, self.triages, self.pages, self.decisions, self.exports = [], [], [], [], [], []
        self.numbers = Counter()

    def new_path(self, kind):
        self.numbers[kind] += 1
        return self.root / f"{kind}{self.numbers[kind]:03d}"

    def chance(self, probability):
        return self.random.random() < probability

    def output(self, kind, earlier):
        """One of the folders `earlier`, or a new one."""
        return self.random.choice(earlier) if earlier and self.chance(0.7) else Artefact(self.new_path(kind))

    def keep(self, artefact, artefacts):
        if artefact not in artefacts:
            artefacts.append(artefact)

    def offer(self, artefacts, result):
        """Choose an artefact for a result: one that fits, one with the same case names, or any."""
        alike = [each for each in artefacts if not each.others(result)]
        fitting = [each for each in alike if not each.misfits(result)]
        return self.random.choice(self.random.choice([fitting or artefacts, alike or artefacts, artefacts]))

    def result_for(self, artefact):
        fitting = [each for each in self.results if not artefact.others(each) and not artefact.misfits(each)]
        return self.random.choice(fitting if fitting and self.chance(0.4) else self.results)

    def note_refusal(self, kind, artefact, result, cases):
        for case in cases:
            offered, wanted = artefact.subjects[case], result.subjects[case]
            if offered.patient == wanted.patient:
                self.seen[f"{kind} of another mask"] += 1
            elif offered.mask != wanted.mask:
                self.seen[f"{kind} of another patient"] += 1
            else:
                self.seen[
                    f"{kind} of another patient with {'the same' if wanted.voxels.any() else 'an empty'} mask"
                ] += 1

    def require_failures(self, error, result, files, may_fail=()):
        """The cases in `files` fail, each with a message that names its file and its mask. No other case does."""
        failed = getattr(error, "failures", result.subjects if error else {}).keys()
        assert files.keys() <= failed <= {*files, *may_fail}, error
        assert all(names_both(error, file, result, case) for case, file in files.items()), error
        return set(failed)

    def require_own_images(self, result):
        """Every image that was read for display is that of the result's patient."""
        assert set(self.drawn) <= result.patients.items(), "no mask is drawn over another patient"
        return {case for case, _ in self.drawn}

    def wrong_images(self, images, result):
        return {case: images.path / f"{case}_0000.nii.gz" for case in images.misfits(result)}

    def receive_patients(self):
        """Some patients give way to others, by preference with the same mask. The last case comes and goes."""
        patients = self.inbox.patients
        for case in "abc":
            if case not in patients or self.chance(0.5):
                free = [name for name in PATIENTS if name not in patients.values()]
                alike = [name for name in free if PATIENTS[name] == PATIENTS.get(patients.get(case))]
                patients[case] = self.random.choice(alike if alike and self.chance(0.7) else free)
        if self.chance(0.7):
            del patients["c"]
        self.inbox.subjects = {case: Subject(case, patient) for case, patient in patients.items()}
        copy_as_cases(self.archive / "images", patients, self.inbox.path)
        self.weeks.append(Artefact(shutil.copytree(self.inbox.path, self.new_path("week")), self.inbox.subjects))
        if not self.results or self.chance(0.8):
            self.segment()

    def segment(self):
        command, overwrite = self.random.choice(["predict", "combine"]), self.chance(0.6)
        result = self.output(command, [each for each in self.results if each.path.name.startswith(command)][-1:])
        before = visible(result.path)
        if command == "predict":
            error = attempt(nnunet_unc.predict, self.ensemble, self.inbox.path, result.path, overwrite=overwrite)
        else:
            members = run_stock(self.archive, self.inbox.patients, self.inbox.path)
            error = attempt(nnunet_unc.combine, members, result.path, overwrite=overwrite)
        is_replaced = not result.patients.items() <= self.inbox.patients.items()
        if is_replaced and not overwrite:
            assert "holds results for other input files" in str(error) and visible(result.path) == before
            self.seen[f"{command} refused"] += 1
            return
        assert error is None
        result.subjects = {case: each.with_mask(true_mask(each.patient)) for case, each in self.inbox.subjects.items()}
        self.require_masks(result)
        self.keep(result, self.results)
        self.seen[f"{command} replaced patients"] += is_replaced

    def require_masks(self, result):
        masks = {path.name.removesuffix(".nii.gz"): fakes.load(path) for path in result.path.glob("*.nii.gz")}
        assert masks.keys() == result.subjects.keys()
        assert all(np.array_equal(masks[case], subject.voxels) for case, subject in result.subjects.items())

    def triage(self):
        result, folder = self.random.choice(self.results), self.output("triage", self.triages[-1:])
        images = self.offer([*self.weeks, self.inbox], result) if self.chance(0.4) else None
        error = attempt(nnunet_unc.triage, result.path, folder.path, images=images and images.path)
        if images:
            absent = result.others(images)
            failed = self.require_failures(error, result, self.wrong_images(images, result), absent)
            self.note_refusal("triage: image", images, result, images.misfits(result))
        else:
            failed, wrong = self.require_failures(error, result, {}), self.wrong_images(self.inbox, result)
            assert all(names_both(self.caplog.text, file, result, case) for case, file in wrong.items())
            self.seen["triage: replaced image left out"] += bool(wrong)
        shown = self.require_own_images(result)
        images = images or self.inbox
        assert shown == images.subjects.keys() & result.subjects.keys() - images.misfits(result)
        if not isinstance(error, nnunet_unc.UserError):
            table = fakes.table(folder.path / "triage.csv")
            assert set(table["case"]) == result.subjects.keys()
            assert set(table.query("verdict == 'unusable'")["case"]) == failed
            folder.subjects = dict(result.subjects)
            self.keep(folder, self.triages)

    def review(self):
        result, page = self.random.choice(self.results), self.output("review", self.pages[-1:])
        images = self.offer([*self.weeks, self.inbox], result)
        triage = self.offer(self.triages, result) if self.triages and self.chance(0.6) else None
        before = visible(page.path)
        error = attempt(nnunet_unc.write_review, result.path, images.path, page.path, triage=triage and triage.path)
        shown = self.require_own_images(result)
        if triage and self.verdicts_are_refused(triage, result, error):
            assert isinstance(error, nnunet_unc.UserError) and visible(page.path) == before
            return
        failed = self.require_failures(error, result, self.wrong_images(images, result), result.others(images))
        self.note_refusal("review: image", images, result, images.misfits(result))
        if isinstance(error, nnunet_unc.UserError) or "stays as it was" in str(error):
            assert visible(page.path) == before
            is_other = any(page.patients.get(case, patient) != patient for case, patient in result.patients.items())
            assert isinstance(error, nnunet_unc.UserError) or not is_other, "no page of another patient stays"
            return
        cases = page_data((page.path / "review.html").read_bytes())["cases"]
        assert {case["name"] for case in cases} == shown == result.subjects.keys() - failed
        assert all(bool(case["verdict"]) == bool(triage) for case in cases)
        page.subjects = {case: result.subjects[case] for case in sorted(shown)}
        self.keep(page, self.pages)
        self.seen["verdict taken" if triage else "review: image taken"] += 1

    def verdicts_are_refused(self, triage, result, error):
        file = triage.path / "triage.csv"
        if triage.subjects.keys() != result.subjects.keys():
            assert str(file) in str(error)
            return True
        misfits = triage.misfits(result)
        named = [case for case in misfits if names_both(error, file, result, case)]
        assert bool(named) == bool(misfits), error
        self.note_refusal("verdict", triage, result, named)
        return bool(misfits)

    def report(self):
        result = self.random.choice(self.results)
        images = self.offer([*self.weeks, self.inbox], result) if self.chance(0.6) else None
        references = copy_as_cases(self.archive / "references", result.patients, self.root / "references")
        output = self.new_path("report")
        error = attempt(nnunet_unc.write_report, result.path, references, output, images=images and images.path)
        shown, wrong = self.require_own_images(result), self.wrong_images(images or self.inbox, result)
        with_dice = {case for case, each in result.subjects.items() if PATIENTS[each.patient] or each.voxels.any()}
        examples = with_dice or result.subjects.keys()  # the report uses no other case's image
        wrong = {case: file for case, file in wrong.items() if case in examples}
        if images and wrong:
            assert any(names_both(error, file, result, case) for case, file in wrong.items()), error
            assert not visible(output)
            self.seen["report: image of another patient"] += 1
            return
        assert error is None
        assert shown == (images or self.inbox).subjects.keys() & examples - wrong.keys()
        assert all(names_both(self.caplog.text, file, result, case) for case, file in wrong.items())
        self.seen["report: replaced image left out" if wrong else "report: image taken"] += 1

    def decide(self):
        """Mark cases on a page as checked, reject their first lesion, or both, with the codes that the page holds."""
        if not self.pages:
            return
        page, decisions = self.random.choice(self.pages), Artefact(self.new_path("decisions").with_suffix(".csv"))
        data = page_data((page.path / "review.html").read_bytes())
        rows = ["case,label,kind,number,decision,check,format"]
        for case in self.random.sample(data["cases"], self.random.randint(1, len(data["cases"]))):
            name, subject = case["name"], page.subjects[case["name"]]
            decisions.subjects[name], lesions = subject, ndimage.label(subject.voxels)[0]
            if lesions.any() and self.chance(0.6):
                check = case["labels"][0]["findings"]["lesion"]["check"]
                rows.append(f"{name},lesion,lesion,1,reject,{check},{data['format']}")
                decisions.changes[name] = lesions > 1
            if name not in decisions.changes or self.chance(0.5):
                rows.append(f"{name},,case,,checked,{case['check']},{data['format']}")
        decisions.path.write_text("\n".join(rows))
        self.decisions.append(decisions)

    def apply_decisions(self):
        if self.decisions:
            decisions = self.random.choice(self.decisions)
            self.apply("decision", decisions, lambda case: decisions.path, decisions=decisions.path)

    def apply_edits(self):
        if self.exports:
            self.apply_export(self.random.choice(self.exports))

    def apply_the_edit_of_an_absent_case(self):
        """Chance rarely leads here, so each lab ends with this if it can."""
        self.tidy_up()
        for export, result in itertools.product(self.exports, self.results):
            if export.changes.keys() - result.subjects.keys():
                self.apply_export(export, result)
                return

    def apply_export(self, export, result=None):
        self.apply("edit", export, lambda case: export.path / f"{case}{ENDING}", result, edited=export.path)

    def apply(self, kind, artefact, file_of, result=None, **option):
        result = result or self.result_for(artefact)
        new = Artefact(self.new_path("applied"))
        error = attempt(nnunet_unc.apply, result.path, new.path, **option)
        absent = artefact.others(result)
        if kind == "edit":  # a file that is as it was exported holds nobody's work
            absent &= artefact.changes.keys()
        if unplaced := [*artefact.strays, *map(file_of, absent)]:
            assert isinstance(error, nnunet_unc.UserError) and not visible(new.path), "no edit is passed over"
            assert any(path.name in str(error) for path in unplaced) and str(artefact.path) in str(error), error
            self.seen[f"{kind} under another name" if artefact.strays else f"{kind} of an absent case"] += 1
            return
        failed = self.require_failures(error, result, {case: file_of(case) for case in artefact.misfits(result)})
        self.note_refusal(kind, artefact, result, failed)
        for case in sorted(result.subjects.keys() - failed):
            subject = result.subjects[case]
            new.subjects[case] = subject.with_mask(artefact.changes.get(case, subject.voxels))
            self.seen[f"{kind} taken"] += case in artefact.changes
            if kind == "decision" and case in artefact.subjects:
                assert nnunet_unc.open_result(new.path).record(case).review
        self.require_masks(new)
        if not failed:
            self.results.append(new)

    def export(self):
        result, folder = self.random.choice(self.results), self.output("export", self.exports[-2:])
        before = visible(folder.path)
        error = attempt(nnunet_unc.export, result.path, folder.path, format="slicer")
        files, edited = visible(folder.path), folder.changes.keys()
        edits = [
            *(f"{case}{ENDING}" for case in edited),
            *(str(path.relative_to(folder.path)) for path in folder.strays),
        ]
        assert all(files[name] == before[name] for name in edits), "an edit stays"
        if leftovers := edited & folder.others(result):
            assert isinstance(error, nnunet_unc.UserError) and files == before
            assert any(f"{case}{ENDING}" in str(error) for case in leftovers), error
            self.seen["export: edited leftover refused"] += 1
            return
        misfits = edited & folder.misfits(result)
        wrong = {case for case in misfits if folder.patients[case] != result.patients[case]}
        failed = self.require_failures(
            error, result, {case: folder.path / f"{case}{ENDING}" for case in wrong}, misfits
        )
        assert all(f"{case}{ENDING}" in self.caplog.text for case in edited - failed), "no edit is passed over"
        self.seen["export: edit of another patient"] += bool(wrong)
        self.seen["export: edit kept"] += bool(edited - misfits)
        self.seen["export: leftover removed"] += bool(folder.others(result)) and len(failed) < len(result.subjects)
        self.seen["export: patient replaced"] += bool(folder.misfits(result) - edited)

        nnunet_unc.export(result.path, fresh := self.new_path("fresh"), format="slicer")
        wanted, is_done = visible(fresh), not isinstance(error, nnunet_unc.UserError)
        assert not is_done or files.keys() <= {*wanted, *edits}, "only the result's cases are there"
        for name in wanted:
            assert name.partition(".")[0] in edited or files[name] == wanted[name], f"{name} is of this result"
        folder.subjects = (
            ({} if is_done else folder.subjects) | result.subjects | {case: folder.subjects[case] for case in edited}
        )
        self.keep(folder, self.exports)

    def edit(self):
        """Paint a new lesion into an exported file. It is saved in place, under another name, or as another case."""
        if not self.exports:
            return
        export = self.random.choice(self.exports[-2:])
        case, other = self.random.sample(sorted(export.subjects), 2)
        subject, path = export.subjects[case], export.path / f"{case}{ENDING}"
        mask = export.changes.get(case, subject.voxels).copy()
        voxel = self.random.choice([voxel for voxel in np.ndindex(1, 8, 8) if not mask[7, 2 * voxel[1], 2 * voxel[2]]])
        mask[voxel := (7, 2 * voxel[1], 2 * voxel[2])] = 1
        if self.chance(0.2):
            stray = export.path / self.random.choice(OTHER_NAMES).format(case)
            export.strays[paint(path, voxel, stray)] = subject, mask
            return
        name = other if self.chance(0.1) else case
        paint(path, voxel, export.path / f"{name}{ENDING}")
        export.subjects[name], export.changes[name] = subject, mask

    def tidy_up(self):
        """Give the edits the names of their cases, as the messages ask."""
        for export in self.exports:
            while export.strays:
                path, (subject, mask) = export.strays.popitem()
                path.replace(export.path / f"{subject.case}{ENDING}")
                export.subjects[subject.case], export.changes[subject.case] = subject, mask


WEIGHTS = {
    **{"receive_patients": 4, "segment": 1, "triage": 3, "review": 6, "report": 1.5},
    **{"decide": 3, "apply_decisions": 5, "export": 4, "edit": 3, "tidy_up": 1, "apply_edits": 5},
}
OUTCOMES = {
    *(f"{command} {outcome}" for command in ("predict", "combine") for outcome in ("refused", "replaced patients")),
    *(f"{page}: image of another patient" for page in ("triage", "review", "report")),
    *("triage: replaced image left out", "report: replaced image left out"),
    *(f"{kind} taken" for kind in ("review: image", "report: image", "verdict", "decision", "edit")),
    *(
        f"{kind} of another {what}"
        for kind in ("verdict", "decision", "edit")
        for what in ("mask", "patient", "patient with the same mask", "patient with an empty mask")
    ),
    *("decision of an absent case", "edit of an absent case", "edit under another name"),
    *("export: edit kept", "export: edit of another patient", "export: patient replaced"),
    *("export: leftover removed", "export: edited leftover refused"),
}


@pytest.mark.slow
def test_patients_are_never_confused_in_random_use(archive, tmp_path, monkeypatch, caplog):
    ensemble, drawn, seen = make_model(tmp_path / "model"), [], Counter()
    patient_of = {(archive / f"images/{patient}_0000.nii.gz").read_bytes(): patient for patient in PATIENTS}
    read_grey = ImageFormat.read_grey

    def read_and_note(self, path, like):
        drawn.append((path.name.removesuffix("_0000.nii.gz"), patient_of[path.read_bytes()]))
        return read_grey(self, path, like)

    monkeypatch.setattr(ImageFormat, "read_grey", read_and_note)
    monkeypatch.setattr(report, "page_files", lambda *_, **__: {"report.html": b""})  # its figures take seconds

    for seed in range(EXAMPLES // 2):
        lab = Lab(tmp_path / f"lab{seed}", seed, archive, ensemble, drawn, seen, caplog)
        steps = ["receive_patients", *lab.random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=STEPS)]
        for step in [*steps, "apply_the_edit_of_an_absent_case"]:
            print(f"lab {seed}: {step}")  # shown if the test fails
            drawn.clear()
            caplog.clear()
            getattr(lab, step)()
        shutil.rmtree(lab.root)
    print(seen)
    assert sorted(OUTCOMES - set(+seen)) == []


def combined(archive, root, name, **patients):
    """Put patients into the inbox under these case names, and return their result and the inbox."""
    inbox = copy_as_cases(archive / "images", patients, root / "inbox")
    nnunet_unc.combine(run_stock(archive, patients, inbox), root / name)
    return root / name, inbox


def test_an_image_that_came_after_the_stock_prediction_is_not_taken_for_its_input(archive, tmp_path, caplog):
    inbox = copy_as_cases(archive / "images", {"a": "Ann"}, tmp_path / "inbox")
    members = run_stock(archive, {"a": "Ann"}, inbox)
    copy_as_cases(archive / "images", {"a": "Cem"}, inbox)
    later = (members[-1] / "a.npz").stat().st_mtime + 7 * 24 * 3600
    os.utime(inbox / "a_0000.nii.gz", (later, later))
    nnunet_unc.combine(members, tmp_path / "result")
    assert "1 image(s) have changed since nnU-Net predicted" in caplog.text
    nnunet_unc.triage(members[0], tmp_path / "triage")
    assert "a_0000.nii.gz has changed since" in caplog.text
    own = copy_as_cases(archive / "images", {"a": "Ann"}, tmp_path / "own")
    assert not attempt(nnunet_unc.write_review, tmp_path / "result", own, tmp_path / "review")


def test_the_verdict_on_a_failed_case_is_not_shown_for_another_patient(archive, tmp_path):
    first, _ = combined(archive, tmp_path, "first", a="Ann", b="Dan")
    second, inbox = combined(archive, tmp_path, "second", a="Cem", b="Dan")
    with pytest.raises(nnunet_unc.CasesFailedError):
        nnunet_unc.triage(first, tmp_path / "triage", images=inbox)
    assert attempt(nnunet_unc.write_review, second, inbox, tmp_path / "review", triage=tmp_path / "triage")
    own = copy_as_cases(archive / "images", {"a": "Ann", "b": "Dan"}, tmp_path / "own")
    nnunet_unc.write_review(first, own, tmp_path / "review", triage=tmp_path / "triage")


def test_the_verdict_on_an_unfinished_case_is_not_shown_for_a_finished_one(archive, tmp_path):
    result, inbox = combined(archive, tmp_path, "result", a="Ann", b="Dan")
    (result / "members/a.json").unlink()
    assert attempt(nnunet_unc.triage, result, tmp_path / "triage").failures.keys() == {"a"}
    options = {"output": tmp_path / "review", "triage": tmp_path / "triage"}
    assert attempt(nnunet_unc.write_review, result, inbox, **options).failures.keys() == {"a"}
    combined(archive, tmp_path, "result", a="Cem", b="Dan")
    assert "has no `check`" in str(attempt(nnunet_unc.write_review, result, inbox, **options))


def test_the_page_of_another_patient_does_not_stay_for_a_case_that_fails(archive, tmp_path):
    first, inbox = combined(archive, tmp_path, "first", a="Ann", b="Dan")
    page = nnunet_unc.write_review(first, inbox, tmp_path / "review")
    earlier = page.read_bytes()
    second, inbox = combined(archive, tmp_path, "second", a="Cem", b="Dan")
    (inbox / "a_0000.nii.gz").unlink()
    with pytest.raises(nnunet_unc.CasesFailedError):
        nnunet_unc.write_review(second, inbox, page.parent)
    assert page.read_bytes() != earlier


@pytest.mark.parametrize("has_images_at_first", [True, False])
def test_decisions_outlive_combining_the_same_predictions_again(archive, tmp_path, has_images_at_first):
    inbox = copy_as_cases(archive / "images", {"a": "Ann"}, tmp_path / "inbox")
    members = run_stock(archive, {"a": "Ann"}, inbox)
    images = inbox if has_images_at_first else inbox.rename(tmp_path / "moved")
    nnunet_unc.combine(members, result := tmp_path / "result")
    (case,) = page_data(nnunet_unc.write_review(result, images, tmp_path / "review").read_bytes())["cases"]
    decisions = tmp_path / "decisions.csv"
    decisions.write_text(f"case,label,kind,number,decision,check,format\na,,case,,checked,{case['check']},3\n")
    images.rename(tmp_path / "moved" if has_images_at_first else inbox)
    nnunet_unc.combine(members, result, overwrite=True)
    nnunet_unc.apply(result, tmp_path / "applied", decisions=decisions)
