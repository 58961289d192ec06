"""What a calibration holds for, in each mix of ensemble, options, image, edit and format, against recorded answers.

The answers in tests/stored/applicability say what the code did when they were recorded, not that it was right. With
RECORD_APPLICABILITY=1, `pytest -m slow` rewrites them. That is legitimate for a new mix, or for a change of behaviour
or wording that is meant, and then each line of their diff needs a reason. It is never legitimate for a refactoring.

An answer is a block `[mix]` of lines `keys: value`, where keys with one value share a line. `<tag>` stands for a
sentence or a list of columns, which the end of the file spells out. A case's line has the values of the calibration's
columns in the table's order, with "-" for an empty one, and then names the other columns that are empty.
After a bar follow its lesions, the voxels of its generous mask, its raw map, and its lesions' mean probability.

Only public names and files are used. The networks and the calibrations' numbers are set by hand, so that no answer
hangs on a fit or on the last bits of a CPU's arithmetic.
"""

import hashlib
import json
import logging
import math
import os
import re
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import fakes
import nrrd
import numpy as np
import pandas as pd
import pytest

import nnunet_unc

STORED = Path(__file__).parents[1] / "stored"
ANSWERS = STORED / "applicability"
CALIBRATED = re.compile(r"expected_dice|dice_low|lowest_risk|shift_alarm|(volume|lesions)_(low|high).*")
LEGEND = "[sentences]"

# Scans, models and stock folders

SHAPE = (8, 16, 16)
SURE, LIKELY, FAINT, SPECK = np.s_[1:4, 1:5, 1:5], np.s_[5:7, 2:5, 2:5], np.s_[5:7, 10:13, 2:5], np.s_[4, 5, 5]
"""The lesions. The speck touches the sure one at a corner, so the connectivity decides whether they are one."""
IMAGES = ("ordinary", "cropped", "shifted", "blank")
"""`cropped` has a finding of the input checks, `shifted` raises only the shift alarm, and `blank` is unusable."""
EDITS = ("changed", "same", "untouched", "shifted")
MODELS = {
    "two": {"folds": (0, 1)},
    "other two": {"folds": (0, 1), "gain": 1.3},
    "three": {"folds": (0, 1, 2)},
    "lone": {"folds": (0,)},
    "classes": {"folds": (0, 1), "labels": fakes.CLASSES},
    "lone classes": {"folds": (0,), "labels": fakes.CLASSES},
}
ENSEMBLES = {name: (name, {}) for name in MODELS} | {
    "two, other step": ("two", {"step_size": 1}),
    "two, mean logits": ("two", {"average": "logits"}),
    "two, four passes": ("two", {"passes": 4}),
    "lone, no mirrors": ("lone", {"mirror": False}),
}


def brightness(case):
    """How much brighter than the background each voxel is, from 0 to 1."""
    levels = np.zeros(SHAPE, np.float32)
    if case not in ("blank", "empty"):
        levels[SURE], levels[LIKELY], levels[FAINT], levels[SPECK] = 1, 0.68, 0.45, 1
    return levels[..., :8] if case == "cropped" else levels


def write_images(folder, cases):
    for case in cases:
        levels = brightness(case)
        noise = 0 if case in ("shifted", "blank") else 0.1 * fakes.noise(levels.shape)
        fakes.save(folder / f"{case}_0000.nii.gz", 100 + 100 * levels + noise)
    return folder


def plans():
    geometry = {"original_median_shape_after_transp": SHAPE, "original_median_spacing_after_transp": (1, 1, 1)}
    return fakes.plans_json(patch=SHAPE) | geometry


def write_model(folder, folds, gain=1.5, labels=fakes.LESION):
    """Each fold finds bright voxels, by its own threshold. It leans on one neighbour, so its mirrors differ."""
    fakes.make_model(folder, plans(), fakes.dataset_json(labels), folds=folds)

    def set_weights(checkpoint):
        checkpoint["inference_allowed_mirroring_axes"] = (2,)
        threshold = 2.4 + 0.9 * checkpoint["init_args"]["fold"]
        for key, value in checkpoint["network_weights"].items():
            value.fill_(value.ndim == 1 and key.endswith("weight"))
            if "seg_layers" in key:
                for head in range(1, len(labels)):
                    value[head] = head * gain if key.endswith("weight") else -gain * (threshold + 4.6 * (head - 1))
            elif value.ndim == 5 and value.shape[1] == 1:
                value[0, 0, 1, 1, 1], value[0, 0, 1, 1, 2] = 1, 0.25
            elif value.ndim == 5 and key.startswith("decoder.stages"):
                value[0, 4, 1, 1, 1] = 1  # the skip connection

    for fold in folds:
        fakes.edit_checkpoint(folder / f"fold_{fold}/checkpoint_final.pth", set_weights)
    return folder


def write_stock(folder, cases, member, images, labels=fakes.LESION):
    def heads(case):
        cuts = [0.4, 0.6, 0.8] if labels is fakes.REGIONS else [0.4]
        maps = [1 / (1 + np.exp(-9 * (brightness(case) - cut - 0.11 * member))) for cut in cuts]
        return maps if labels is fakes.REGIONS else maps[0]

    fakes.make_stock_folder(folder, {case: heads(case) for case in cases}, labels)
    fakes.describe(folder, plans(), fakes.dataset_json(labels))
    arguments = {"list_of_lists_or_source_folder": str(images)}
    (folder / "predict_from_raw_data_args.json").write_text(json.dumps(arguments))
    return folder


def paint(path):
    mask = fakes.load(path)
    mask[0, -2:, -2:] = 1 - mask[0, -2:, -2:]
    fakes.save(path, mask)


# Calibrations

NO_RECALIBRATION = {"method": "none"}
BOUNDS = {
    "level": 0.9,
    "non_empty": {"volume": 1.3, "lesions": 1.1},
    "empty": {"volume": 0.7, "lesions": 1.2},
    "generous_threshold": 0.125,
}
NO_INTERVALS = {"level": 0.9, "generous_threshold": 0.125}


def case_model(threshold):
    return {
        "threshold": threshold,
        "coefficients": [0.3, 0.8, 0.1, 0.05, 0.1],
        "intercept": 0.2 - (threshold or 0),  # so that the estimate shows which model gave it
        "level": 0.9,
        "margin": 0.15,
        "scores": [[0.1, 0.2]] + [[0.8, 0.9]] * 38,
        "patients": 39,
        "keys": [[scan, scan, False] for scan in range(39)],
        "scans_per_patient": 1,
    }


def lesion_model(doubt):
    return {"doubt": doubt, "size": "volume_ml", "coefficients": [-2, 0.5], "intercept": 2.5}


def shift_alarm(usual=0, patients=39):
    """An alarm that heeds only the share of flat voxels: 0 with noise, and more than a half in `shifted`."""
    alarm = json.loads((STORED / "format3/calibration.json").read_text())["shift_alarm"]
    for aspect in alarm["aspects"]:
        count, is_heeded = len(aspect["features"]), aspect["features"] == ["flat_share:0"]
        aspect |= {"mean": [usual] * count, "scale": [0.05 if is_heeded else 1e6] * count}
    counts = [0] * len(alarm["trait_counts"])
    return alarm | {"held_out_patients": patients, "score_histogram": {"40": patients}, "trait_counts": counts}


MOVED = {"threshold": 0.75, "case_models": [case_model(0.75), case_model(0.5)]}
OUT_OF_FOLD = {"out_of_fold": True, "lesion_model": None, "bounds": None, "case_models": []}
"""All that `calibrate` leaves out of an out-of-fold fit."""


UNKNOWN_PROVENANCE = {"rests_on": "unknown", "bounds": None, "case_models": []}


class Bench:
    """Makes the inputs that the mixes share, each once, and a new path for everything else."""

    def __init__(self, root):
        self.root, self._count = root, 0
        for name in ("images", "model", "ensemble", "raw", "stock", "combined", "identity"):
            setattr(self, name, cache(getattr(self, name)))

    def path(self, ending=""):
        self._count += 1
        return self.root / f"{self._count}{ending}"

    def copy(self, folder):
        return shutil.copytree(folder, self.path())

    def images(self, cases):
        return write_images(self.path(), cases)

    def model(self, name):
        return write_model(self.path(), **MODELS[name])

    def ensemble(self, name):
        model, options = ENSEMBLES[name]
        return nnunet_unc.Ensemble(self.model(model), device="cpu", precision="fp32", plain_network=True, **options)

    def predict(self, name, output, cases=IMAGES, **options):
        nnunet_unc.predict(self.ensemble(name), self.images(cases), output, read_workers=1, write_workers=1, **options)
        return output

    def raw(self, name, cases=IMAGES):
        return self.predict(name, self.path(), cases)

    def stock(self, member, regions=False):
        """One member's folder. The image of `unseen` is not available, and `empty` has an empty mask."""
        cases = ("ordinary", "shifted", "unseen") if regions else (*IMAGES, "empty", "unseen")
        labels = fakes.REGIONS if regions else fakes.LESION
        return write_stock(self.path(), cases, member, self.images((*IMAGES, "empty")), labels)

    def combined(self, members, regions=False):
        nnunet_unc.combine([self.stock(member, regions) for member in range(members)], output := self.path(), workers=1)
        return output

    def identity(self, result):
        """What `calibrate` says of the ensemble of a result."""
        reference, path = self.path(), self.path(".json")
        reference.mkdir()
        for mask in result.glob("*.nii.gz"):
            shutil.copy(mask, reference)
        nnunet_unc.calibrate(result, reference, path, method="none", held_out=True, workers=1)
        content = json.loads(path.read_text())
        return {key: content[key] for key in ("ensemble", "members", "checkpoints", "label_values")}

    def calibration(self, result, only=None, **changes):
        """A calibration of a result's ensemble with every part. `changes` are to the file, or to each label's fit."""
        identity = self.identity(result)
        threshold = None if len(identity["label_values"]) == 2 else 0.5
        fit = {
            "recalibration": {"method": "platt", "slope": 1.3, "intercept": -0.6},
            "threshold": threshold,
            "lesion_model": lesion_model("lsu" if changes.get("members", identity["members"]) > 1 else "mean_entropy"),
            "bounds": BOUNDS,
            "case_models": [case_model(threshold)],
        }
        content = {
            "format": 3,
            "version": "0.3.1",
            "out_of_fold": False,
            "rests_on": "held_out",
            "patients": 39,
            "shift_alarm": shift_alarm(),
        }
        content |= identity | {"connectivity": 18, "min_lesion_voxels": 1}
        content["labels"] = {label: dict(fit) for label in identity["label_values"]}
        return self.write_calibration(content, only, changes)

    def stored_calibration(self, number, **changes):
        content = json.loads((STORED / f"format{number}/calibration.json").read_text())
        return self.write_calibration(content, None, changes)

    def write_calibration(self, content, only, changes):
        """With `only`, no other label's fit is changed. No case counts as one that the calibration was fitted on."""
        for key, value in changes.items():
            fits = [fit for label, fit in content["labels"].items() if key in fit and only in (None, label)]
            for part in fits or [content]:
                part[key] = value
        path = self.path(".json")
        path.write_text(json.dumps(content | {"fitted_on": []}))
        return path


# What is observed


def cell(value):
    if pd.isna(value):
        return "-"
    return str(round(float(value), 4)) if isinstance(value, float | np.floating) else str(value)


def row_in_words(row):
    values = [cell(value) for column, value in row.items() if CALIBRATED.fullmatch(column)]
    empty = [column for column, value in row.items() if pd.isna(value) and not CALIBRATED.fullmatch(column)]
    empty = [column for column in empty if column != "rests_on"]  # only an accepted scan has it
    return " ".join(values + (["empty", f"«{' '.join(empty)}»"] if empty else []))


def table(path):
    """Read a table with every number as a float, so that a cell's text does not depend on its neighbours."""
    rows = fakes.table(path)
    return rows.astype(dict.fromkeys(rows.select_dtypes("number"), float))


class Mixes:
    """Runs commands, and keeps what came of each as {mix: {key: value}}. Text in «» is compared exactly."""

    def __init__(self, bench, caplog):
        self.bench, self.answers, self._caplog = bench, {}, caplog

    def _quoted(self, sentences):
        paths = (
            re.escape(str(self.bench.root)) + r"[^\s,]*\w|^\d+(?= has no)"
        )  # a result may be named by its folder alone
        return " ".join(f"«{' '.join(re.sub(paths, 'PATH', sentence).split())}»" for sentence in sentences) or "none"

    @contextmanager
    def _observing(self, mix):
        assert mix not in self.answers
        answer = self.answers[mix] = {}
        self._caplog.clear()
        try:
            yield answer
        except nnunet_unc.UserError as error:
            answer["refused"] = self._quoted([str(error)])
        except nnunet_unc.CasesFailedError as error:
            answer |= {f"failed/{case}": self._quoted([cause]) for case, cause in sorted(error.failures.items())}
        except Exception as error:
            error.add_note(f"This happened in the mix [{mix}].")
            raise
        ours = [record for record in self._caplog.records if record.name.startswith("nnunet_unc")]
        warnings = [record.getMessage() for record in ours if record.levelno >= logging.WARNING]
        answer["warnings"] = self._quoted(text for text in warnings if "To leave it out" not in text)  # names members

    def _result(self, mix, command, triage):
        output = self.bench.path()
        with self._observing(mix) as answer:
            command(output)
        if "refused" in answer:
            return None
        cases, lesions = table(output / "cases.csv"), table(output / "lesions.csv")
        answer["caveats"] = self._quoted(json.loads((output / "run.json").read_text())["caveats"])
        answer["columns"] = self._quoted(" ".join(rows) for rows in (cases, lesions))
        for row in cases.to_dict("records"):
            case, label = row["case"], row["label"]
            own = lesions[(lesions["case"] == case) & (lesions["label"] == label)]
            words = [row_in_words(row), f"{len(own)} lesions"]
            if "p_real" in own and len(own):
                words[-1] += " p_real " + " ".join(map(cell, own["p_real"]))
            if empty := [column for column in own if column != "p_real" and own[column].isna().any()]:
                words[-1] += f" empty «{' '.join(empty)}»"
            if (path := output / "generous" / label / f"{case}.nii.gz").exists():
                words.append(f"generous {np.count_nonzero(fakes.load(path))}")
            if (output / "raw_probability" / label / f"{case}.nii.gz").exists():
                words.append("raw_probability")
            if len(own) and pd.notna(mean := own["mean_probability"].mean()):  # which shows what was recalibrated
                words.append(f"mean {cell(mean)}")
            answer[case if label == "lesion" else f"{case}/{label}"] = " | ".join(filter(None, words))
        if triage:
            self.triage(f"{mix}; triage", output)
        return output

    def predict(self, mix, ensemble, triage=True, **options):
        self.bench.ensemble(ensemble)  # what its first loading logs belongs to no mix
        return self._result(f"predict {mix}", lambda output: self.bench.predict(ensemble, output, **options), triage)

    def combine(self, mix, folders, triage=True, **options):
        return self.run(f"combine {mix}", nnunet_unc.combine, folders, triage=triage, workers=1, **options)

    def apply(self, mix, source, triage=True, **options):
        return self.run(f"apply {mix}", nnunet_unc.apply, source, triage=triage, workers=1, **options)

    def run(self, mix, command, *inputs, triage=True, **options):
        """Observe the result that a command writes and, with `triage`, the verdicts under its own calibration."""
        return self._result(mix, lambda output: command(*inputs, output, **options), triage)

    def triage(self, mix, result, **options):
        output = self.bench.path()
        with self._observing(mix if mix.endswith("triage") else f"triage {mix}") as answer:
            nnunet_unc.triage(result, output, workers=1, **options)
        if "refused" in answer:
            return
        rows = table(output / "triage.csv")
        answer["columns"] = self._quoted([" ".join(rows)])
        for row in rows.sort_values(["case", "label"]).to_dict("records"):
            case, label, reasons = row["case"], row["label"], row.pop("reasons")
            words = [row["verdict"], row_in_words(row), "" if pd.isna(reasons) else self._quoted([reasons])]
            answer[case if label == "lesion" else f"{case}/{label}"] = " | ".join(filter(None, words))

    def scores(self, mix, result):
        """Observe the tables as `open_result` gives them, which follow an edited mask."""
        with self._observing(f"open_result {mix}") as answer:
            opened = nnunet_unc.open_result(result)
            for name in opened.cases:
                case = opened.case(name)
                scores = {column: float(value) for column, value in case.scores().items()}
                p_real = " ".join(map(cell, case.lesions().get("p_real", [])))
                answer[name] = f"«{' '.join(scores)}» {row_in_words(scores)} | p_real {p_real or 'none'}"


# The mixes

TWO_IMAGES = ("ordinary", "shifted")


def ensembles(mixes, bench):
    raw = bench.raw("two")
    own = bench.calibration(raw)
    mixes.predict("without a calibration", "two")
    calibrated = mixes.predict("own ensemble", "two", calibration=own)
    mixes.apply("own ensemble", raw, calibration=own)
    mixes.triage("of a raw result, own ensemble", raw, calibration=own)
    for name in ("other two", "two, other step", "two, mean logits", "two, four passes", "three", "lone"):
        mixes.predict(f"{name}, calibration of two", name, cases=TWO_IMAGES, calibration=own)
    other, no_bounds = bench.calibration(raw, ensemble="0" * 64), bench.calibration(raw, ensemble="0" * 64, bounds=None)
    mixes.apply("other ensemble, no bounds", raw, calibration=no_bounds, triage=False)
    mixes.apply("other ensemble and connectivity", raw, calibration=other, connectivity=26, triage=False)
    foreign = mixes.apply("other ensemble", raw, calibration=other)
    mixes.apply("other ensemble, then no option", foreign, triage=False)
    mixes.triage("made with another ensemble's, given its own", foreign, calibration=own)
    mixes.triage("made with its own, given another ensemble's", calibrated, calibration=other)
    mixes.triage("made with its own, given the same", calibrated, calibration=own)
    mixes.apply("a second calibration", calibrated, calibration=own)
    for members, checkpoints in ((2, None), (2, 1), (3, None), (1, None)):
        calibration = bench.calibration(raw, members=members, checkpoints=checkpoints)
        mixes.apply(f"fit on {members} members of {checkpoints} checkpoints", raw, calibration=calibration)


def lone_checkpoint(mixes, bench):
    """Before format 3 a lone checkpoint was one member, under the same hash. Editing the count gives those pairs."""
    one, mirrors = {"members": 1, "checkpoints": None}, {"members": 2, "checkpoints": 1}
    for name in ("lone", "lone, no mirrors"):
        raw = bench.raw(name)
        on_one = bench.calibration(raw, **one)
        mixes.apply(f"{name}, fit on one member", raw, calibration=on_one)
        mixes.apply(f"{name}, fit on the mirrors", raw, calibration=bench.calibration(raw, **mirrors))
        for maps in (["probability"], ["entropy"], ["lesions"]):
            mix = f"{name}, fit on one member, only {maps[0]}"
            result = mixes.predict(mix, name, cases=TWO_IMAGES, maps=maps, calibration=on_one, triage=False)
            mixes.apply(f"{mix}, then no option", result, triage=False)
    mixes.apply("lone, fit without mirrors", bench.raw("lone"), calibration=on_one)


def out_of_fold(mixes, bench):
    raw, splits = bench.raw("two"), bench.path(".json")
    recalibrating = bench.calibration(raw, **OUT_OF_FOLD)
    plain = bench.calibration(raw, **OUT_OF_FOLD, recalibration=NO_RECALIBRATION)
    mixes.predict("out-of-fold fit", "two", calibration=recalibrating)
    result = mixes.apply("out-of-fold fit", raw, calibration=recalibrating)
    mixes.apply("out-of-fold fit, then a threshold", result, threshold=0.7, triage=False)
    mixes.apply("out-of-fold fit without a recalibration", raw, calibration=plain)
    mixes.apply("out-of-fold fit with every part", raw, calibration=bench.calibration(raw, out_of_fold=True))
    for name in ("two, mean logits", "lone"):
        mixes.apply(f"out-of-fold fit, {name}", bench.raw(name, TWO_IMAGES), calibration=recalibrating, triage=False)
    mixes.combine("out-of-fold fit", [bench.stock(0), bench.stock(1)], calibration=recalibrating, triage=False)
    mixes.apply("out-of-fold fit, one stock folder", bench.stock(0), calibration=recalibrating, triage=False)

    old = bench.copy(STORED / "format1/result")
    mixes.apply("out-of-fold fit, no mean logits", old, calibration=recalibrating)
    mixes.apply("out-of-fold fit without a recalibration, no mean logits", old, calibration=plain, triage=False)
    (old / "members/s0.json").unlink()
    mixes.apply("out-of-fold fit, no mean logits, a case unfinished", old, calibration=recalibrating, triage=False)

    on_one = bench.calibration(raw, members=1, checkpoints=None)
    halves = [list(IMAGES[:2]), list(IMAGES[2:])]
    splits.write_text(json.dumps([{"train": halves[1 - fold], "val": halves[fold]} for fold in (0, 1)]))
    folds = mixes.predict("out of fold", "two", out_of_fold=True, splits=splits)
    mixes.predict(
        "out of fold, held-out fit", "two", out_of_fold=True, splits=splits, calibration=bench.calibration(raw)
    )
    mixes.apply("out-of-fold result, its own fit", folds, calibration=bench.calibration(folds, **OUT_OF_FOLD))
    mixes.apply("out-of-fold result, fit on one member", folds, calibration=on_one)
    validation = write_stock(bench.path() / "fold_0/validation", TWO_IMAGES, 0, bench.images(IMAGES))
    mixes.apply("validation folder, fit on one member", validation, calibration=on_one)


def stock_folders(mixes, bench):
    raw, folders = bench.combined(2), [bench.stock(member) for member in range(3)]
    own = bench.calibration(raw)
    mixes.triage("without a calibration", raw)
    mixes.triage("of a raw result", raw, calibration=own)
    calibrated = mixes.combine("own folders", folders[:2], calibration=own)
    mixes.apply("own folders", raw, calibration=own, triage=False)
    mixes.apply("own folders, then no option", calibrated, triage=False)
    mixes.combine("three folders", folders, calibration=own)
    mixes.combine("mean logits", folders[:2], calibration=own, average="logits", triage=False)
    mixes.combine("other threshold", folders[:2], calibration=own, lesions=nnunet_unc.LesionOptions(0.7), triage=False)
    mixes.apply("no bounds", raw, calibration=bench.calibration(raw, bounds=None))
    mixes.apply("no limits for empty masks", raw, calibration=bench.calibration(raw, bounds=BOUNDS | {"empty": None}))
    mixes.apply("calibration of a model", raw, calibration=bench.calibration(bench.raw("two")), triage=False)
    alone = bench.calibration(folders[0])
    mixes.apply("one folder, its own fit", folders[0], calibration=alone)
    mixes.triage("of one folder, its own fit", folders[0], calibration=alone)

    masks = bench.copy(folders[0])
    for path in masks.glob("*.npz"):
        path.unlink()
    mixes.combine("only masks", [masks], calibration=alone)
    mixes.apply("only masks", masks, calibration=alone)
    mixes.triage("of only masks", masks, calibration=alone)


def options(mixes, bench):
    raw = bench.raw("two", TWO_IMAGES)
    own, moved = (bench.calibration(bench.raw("two"), **changes) for changes in ({}, MOVED))
    calibrated = mixes.apply("fitted options", raw, calibration=own, triage=False)
    mixes.apply("fitted options, then no option", calibrated)
    for option, value, fitted in (("threshold", 0.7, 0.5), ("connectivity", 26, 18), ("min_lesion_voxels", 3, 1)):
        other = mixes.apply(f"other {option}", raw, calibration=own, **{option: value})
        mixes.apply(f"other {option}, then {fitted}", other, **{option: fitted})
        mixes.apply(f"other {option}, then no option", other, triage=False)
        mixes.apply(f"fitted options, then other {option}", calibrated, **{option: value}, triage=False)
    lesions = nnunet_unc.LesionOptions(connectivity=26)
    mixes.predict("other connectivity", "two", cases=TWO_IMAGES, calibration=own, lesions=lesions, triage=False)
    joined = mixes.apply("no calibration, other connectivity", raw, connectivity=26, triage=False)
    mixes.triage("of a raw result with other connectivity", joined, calibration=own)
    mixes.apply("no calibration, other connectivity, then a calibration", joined, calibration=own, triage=False)
    mixes.apply("fit with other options", raw, calibration=bench.calibration(bench.raw("two"), min_lesion_voxels=3))
    plain = bench.calibration(bench.raw("two"), recalibration=NO_RECALIBRATION)
    mixes.apply("no recalibration, the fitted threshold named", raw, calibration=plain, threshold=0.5)

    at_moved = mixes.apply("moved threshold", raw, calibration=moved)
    mixes.triage("of a raw result, moved threshold", raw, calibration=moved)
    mixes.triage("made with a moved threshold, given a fit without", at_moved, calibration=own)
    mixes.apply("moved threshold, then back to raw 0.5", at_moved, threshold=0.3543)

    for maps in (["entropy", "lesions"], ["probability"]):
        result = mixes.predict(f"only {maps[0]}", "two", cases=TWO_IMAGES, calibration=own, maps=maps)
        mixes.scores(f"only {maps[0]}", result)
        mixes.apply(f"only {maps[0]}, then no option", result, triage=False)
        mixes.apply(f"only {maps[0]}, then a threshold", result, threshold=0.7, triage=False)


def parts(mixes, bench):
    full, raw = bench.raw("two"), bench.raw("two", TWO_IMAGES)
    variants = {
        "no bounds": {"bounds": None},
        "no intervals": {"bounds": NO_INTERVALS},
        "no generous mask": {"bounds": BOUNDS | {"generous_threshold": None}},
        "tiny generous threshold": {"bounds": BOUNDS | {"generous_threshold": 1e-9}},
        "no lesion model": {"lesion_model": None},
        "no case models": {"case_models": []},
        "no margin": {"case_models": [case_model(0.5) | {"margin": None}]},
        "no shift alarm": {"shift_alarm": None},
        "no recalibration": {"recalibration": NO_RECALIBRATION},
    }
    calibrations = {name: bench.calibration(full, **changes) for name, changes in variants.items()}
    results = {name: mixes.apply(name, raw, calibration=calibration) for name, calibration in calibrations.items()}
    for name in ("no bounds", "no intervals", "tiny generous threshold", "no lesion model"):
        mixes.apply(f"{name}, then other connectivity", results[name], connectivity=26, triage=False)
    foreign = bench.calibration(full, ensemble="0" * 64, **variants["tiny generous threshold"])
    mixes.apply("tiny generous threshold, other ensemble", raw, calibration=foreign, triage=False)
    mixes.triage("given a fit without case models", results["no margin"], calibration=calibrations["no case models"])

    mixes.apply("unknown provenance", raw, calibration=bench.calibration(full, **UNKNOWN_PROVENANCE))

    own = bench.calibration(full)
    mixes.triage("at a risk that needs more patients", full, calibration=own, risk=0.01)
    mixes.triage("at a Dice that no case is sure of", full, calibration=own, min_dice=0.95)
    alarms = {
        "every scan is shifted": shift_alarm(usual=-1),
        "a minority is shifted": shift_alarm(patients=9999),
        "a minority is shifted, and the rest as a whole": shift_alarm(usual=-0.05, patients=999),
        "the alarm is for other features": shift_alarm() | {"feature_version": 0},
    }
    cohort = bench.raw("two", EDITS)
    for name, alarm in alarms.items():
        mixes.triage(f"where {name}", cohort, calibration=bench.calibration(full, shift_alarm=alarm))
    as_a_whole = bench.calibration(full, shift_alarm=shift_alarm(usual=-0.05, patients=999))
    mixes.apply("where the scans are shifted as a whole", cohort, calibration=as_a_whole)


def labels(mixes, bench):
    full, raw = bench.raw("classes"), bench.raw("classes", TWO_IMAGES)
    own = bench.calibration(full)
    calibrated = mixes.apply("classes", raw, calibration=own)
    mixes.triage("of raw classes", raw, calibration=own)
    mixes.apply("classes, a threshold", calibrated, threshold=0.7)
    smaller = mixes.apply("classes, other min_lesion_voxels", calibrated, min_lesion_voxels=3)
    mixes.apply("classes, other min_lesion_voxels, then 1", smaller, min_lesion_voxels=1, triage=False)
    bare = {"recalibration": NO_RECALIBRATION, "bounds": None, "lesion_model": None, "case_models": []}
    mixes.apply("classes, nothing for liver", raw, calibration=bench.calibration(full, only="liver", **bare))
    subset = mixes.predict("only tumour", "classes", cases=TWO_IMAGES, labels=["tumour"], calibration=own)
    mixes.apply("only tumour, then no option", subset, triage=False)
    mixes.apply("only tumour, then other connectivity", subset, connectivity=26)
    mixes.apply("a calibration of other labels", bench.raw("two"), calibration=own)
    mixes.triage("with a calibration of other labels", bench.raw("two"), calibration=own)

    on_one = bench.calibration(bench.raw("lone classes"), members=1, checkpoints=None)
    mix = "lone, fit on one member, only tumour"
    subset = mixes.predict(mix, "lone classes", cases=TWO_IMAGES, labels=["tumour"], calibration=on_one, triage=False)
    mixes.apply(f"{mix}, then no option", subset, triage=False)

    regions = bench.combined(2, regions=True)
    mixes.apply("regions, nothing for core", regions, calibration=bench.calibration(regions, only="core", **bare))


def edits(mixes, bench):
    """Of the cases, `changed` gets another mask, and `same` is handled alike but keeps its voxels."""
    full, raw, decisions = bench.raw("two"), bench.raw("two", EDITS), bench.path(".csv")
    own = bench.calibration(full)
    decisions.write_text(
        "case,label,kind,number,decision\nchanged,lesion,lesion,2,reject\nsame,lesion,lesion,2,accept\n"
    )

    def edited_by_hand(result):
        paint((copy := bench.copy(result)) / "changed.nii.gz")
        fakes.save(copy / "same.nii.gz", fakes.load(copy / "same.nii.gz").astype(np.int16))
        return copy

    def edited_in_slicer(result):
        nnunet_unc.export(result, folder := bench.path(), format="slicer", workers=1)
        voxels, header = nrrd.read(str(folder / "changed.seg.nrrd"), index_order="C")
        voxels[1] = 0
        nrrd.write(str(folder / "changed.seg.nrrd"), voxels, header, index_order="C")
        (folder / "untouched.seg.nrrd").unlink()
        return folder

    sources = {
        "every part": mixes.apply("every part", raw, calibration=own, triage=False),
        "no case models": mixes.apply("no case models", raw, calibration=bench.calibration(full, case_models=[])),
        "no probability": mixes.predict("no probability", "two", cases=EDITS, calibration=own, maps=["lesions"]),
    }
    for name, result in sources.items():
        by_hand = edited_by_hand(result)
        mixes.scores(f"{name}, edited by hand", by_hand)
        mixes.triage(f"{name}, edited by hand", by_hand)
        followed = mixes.apply(f"{name}, edited by hand", by_hand)
        reviewed = mixes.apply(f"{name}, decisions", result, decisions=decisions)
        if name == "every part":
            mixes.apply("edited by hand, no option twice", followed, triage=False)
            mixes.apply("edited by hand, then other connectivity", by_hand, connectivity=26, triage=False)
            mixes.apply("decisions, then no option", reviewed, triage=False)
            mixes.apply("decisions, then a threshold", reviewed, threshold=0.7)
            slicer = edited_in_slicer(result)
            mixes.apply("edited in Slicer", result, edited=slicer)
            mixes.apply("edited in Slicer, with a threshold", result, edited=slicer, threshold=0.7)

    by_hand = edited_by_hand(raw)
    mixes.triage("of a raw result, edited by hand", by_hand, calibration=own)
    mixes.apply("raw, edited by hand, then a calibration", by_hand, calibration=own)
    mixes.apply("decisions and a calibration at once", raw, decisions=decisions, calibration=own)
    reviewed = mixes.apply("raw, decisions", raw, decisions=decisions, triage=False)
    mixes.triage("of a raw result with decisions", reviewed, calibration=own)
    decisions.write_text("case,label,kind,number,decision\nsame,lesion,lesion,2,accept\n")
    mixes.apply("decisions that change no mask", sources["every part"], decisions=decisions)


def formats(mixes, bench):
    home = bench.path()
    for number in (1, 2, 3):
        shutil.copytree(STORED / f"format{number}", home / f"format{number}")
    results = {number: home / f"format{number}/result" for number in (1, 2, 3)}
    for number, result in results.items():
        mixes.triage(f"format {number}, no calibration", result)
        for other in (1, 2, 3):
            mix, calibration = f"format {number}, calibration of format {other}", bench.stored_calibration(other)
            calibrated = mixes.apply(mix, result, calibration=calibration, triage=other == number)
            mixes.triage(mix, result, calibration=calibration, min_dice=0.5, risk=0.2)
            if other == number:
                mixes.apply(f"{mix}, then other connectivity", calibrated, connectivity=6)
                paint(calibrated / "s0.nii.gz")
                mixes.apply(f"{mix}, edited by hand", calibrated)
        with_p_real = bench.stored_calibration(number, lesion_model=lesion_model("lsu"))
        mixes.apply(f"format {number}, its calibration with p_real", result, calibration=with_p_real, triage=False)
    first, images = bench.stored_calibration(1), home / "format1/images"
    mixes.triage("format 1 with its images", results[1], calibration=first, images=images)
    folds = bench.stored_calibration(1, out_of_fold=True, bounds=None, lesion_model=lesion_model("lsu"))
    mixes.apply("format 2, out-of-fold fit of format 1 with p_real", results[2], calibration=folds, triage=False)
    for number in (1, 2):
        folder, calibration = home / f"format{number}", bench.stored_calibration(number)
        ensemble = nnunet_unc.Ensemble(folder / "model", precision="fp32", device="cpu", plain_network=True)
        mix = f"predict with the model and the calibration of format {number}"
        mixes.run(mix, nnunet_unc.predict, ensemble, folder / "images", calibration=calibration, triage=False)


# The recorded answers


def write_answers(path, answers):
    legend = {}

    def tag(match):
        words = re.findall(r"[a-z_]+", match[1].lower())
        words = words[-2:] if words[0] == "case" else [word for word in words if len(word) > 3][:2]
        name = "-".join([*words, hashlib.sha256(match[1].encode()).hexdigest()[:3]])
        assert legend.setdefault(name, match[1]) == match[1]
        return f"<{name}>"

    lines = []
    for mix, answer in answers.items():
        keys = {}
        for key, value in answer.items():
            keys.setdefault(re.sub("«(.*?)»", tag, value), []).append(key)
        lines += [f"[{mix}]", *(f"{' '.join(names)}: {value}" for value, names in keys.items()), ""]
    lines += [LEGEND, *(f"{name}: {text}" for name, text in sorted(legend.items()))]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")


def read_answers(path):
    blocks, legend = path.read_text(encoding="utf-8").split(f"\n\n{LEGEND}\n")
    sentences, answers = dict(line.split(": ", 1) for line in legend.splitlines()), {}
    for block in blocks.split("\n\n"):
        mix, *lines = block.splitlines()
        answers[mix[1:-1]] = {
            key: re.sub("<(.*?)>", lambda match: f"«{sentences[match[1]]}»", value)
            for keys, value in (line.split(": ", 1) for line in lines)
            for key in keys.split()
        }
    return answers


def agree(recorded, now):
    """Decimals may differ by a little more than their rounding, and than that of a stored probability."""
    old, new = (re.findall(r"«.*?»|\S+", value) for value in (recorded, now))
    return len(old) == len(new) and all(
        math.isclose(float(one), float(other), rel_tol=2e-3, abs_tol=2e-4)
        if all(re.fullmatch(r"-?\d+\.\d+", word) for word in (one, other))
        else one == other
        for one, other in zip(old, new, strict=True)
    )


def differences(recorded, now):
    for mix in recorded | now:
        if mix not in recorded or mix not in now:
            yield f"[{mix}] is {'no longer run' if mix in recorded else 'not recorded'}"
            continue
        for key in recorded[mix] | now[mix]:
            old, new = (answers[mix].get(key, "(absent)") for answers in (recorded, now))
            if not agree(old, new):
                yield f"[{mix}] {key}\n  recorded: {old}\n  now:      {new}"


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    root = tmp_path_factory.mktemp("applicability").resolve()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)  # stored results name their images by a relative path
        for name in ("nnUNet_raw", "nnUNet_preprocessed"):  # where splits are looked up
            patch.delenv(name, raising=False)
        yield Bench(root)


@pytest.mark.parametrize(
    "group",
    [ensembles, lone_checkpoint, out_of_fold, stock_folders, options, parts, labels, edits, formats],
    ids=lambda group: group.__name__,
)
@pytest.mark.slow
def test_answers_are_as_recorded(group, bench, caplog):
    caplog.set_level(logging.WARNING, "nnunet_unc")
    mixes, path = Mixes(bench, caplog), ANSWERS / f"{group.__name__}.txt"
    group(mixes, bench)
    caplog.clear()
    if os.environ.get("RECORD_APPLICABILITY") == "1":
        write_answers(path, mixes.answers)
    if found := list(differences(read_answers(path), mixes.answers)):
        pytest.fail(f"{len(found)} difference(s) from {path.name}:\n" + "\n".join(found), pytrace=False)
