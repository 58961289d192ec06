"""The page of `report`: its answers, its tables on paper, and its figures."""

import io
import re
import shlex
from datetime import date

import fakes
import numpy as np
import pypdf
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from report_data import AFFINE, CASES, keep_every_bound, make_study

import nnunet_unc
from nnunet_unc.metrics.intervals import Estimate
from nnunet_unc.metrics.table import MEASURES
from nnunet_unc.report import figures
from nnunet_unc.report.formats import printed

LONG = "nnUNetTrainerCheckpointSampling__nnUNetResEncUNetLPlans__3d_fullres"


@pytest.fixture
def undrawn(monkeypatch):
    """Figures take most of a small report's time."""
    monkeypatch.setattr(figures, "_render", lambda draw: {"png": b""})


def make_masks(folder, masks):
    """A folder of plain masks."""
    fakes.describe(folder)
    for case, mask in masks.items():
        fakes.save(folder / f"{case}.nii.gz", mask.astype(np.uint8), AFFINE)
    return folder


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A report on an ensemble, on one of its members and on plain masks, with raters, a region and subgroups."""
    root = tmp_path_factory.mktemp("study")
    members, truths = make_study(root)
    plain = make_masks(root / LONG, {case: np.roll(truths[case], 3, axis=1) for case in CASES})
    rater = make_masks(root / "rater", {case: np.roll(truths[case], 1, axis=2) for case in CASES})
    region = make_masks(root / "region", {case: np.ones_like(truths[case]) for case in CASES})
    (root / "cases.csv").write_text("case,patient,site\n" + "".join(f"{c},{c},{int(c) % 2}\n" for c in CASES))
    nnunet_unc.write_report(
        [root / "out", root / "m0", plain],
        root / "truth",
        root / "report",
        images=root / "images",
        raters=[root / "truth", rater],
        mask=region,
        cases=root / "cases.csv",
    )
    return root, members, truths


def answers(page, run=0):
    """The answers in a run's card at the top, by question."""
    rows = page.locator("#summary > li").nth(run).locator(".answer").all_inner_texts()
    return dict(row.split("\n\n", 1) for row in rows)


def test_the_page(study, open_page):
    root = study[0]
    page = open_page(root / "report" / "report.html")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 6
    assert re.match(r"Dataset001_Test · 12 cases of 12 patients\s+· (\S+)", page.inner_text("#about"))[1] == str(
        date.fromtimestamp((root / "report/report.html").stat().st_mtime)
    )
    assert page.evaluate("[...document.querySelectorAll('nav a')].every(a => document.querySelector(a.hash))")
    assert page.locator("nav a").count() == page.locator("section").count() + 1
    for words in ("the mean of the probabilities of 4 nnU-Net", "sign-flip", "Gaffke", "Woodruff", "± 4.47 SE"):
        assert words in page.inner_text("#methods")
    assert (root / "report" / "calibration_lesion.pdf").read_bytes().startswith(b"%PDF")

    glance = table_rows(page, "#glance")
    assert glance[0] == f"At a glance out m0 {LONG}"
    assert any(row.startswith("Is it better than m0?") and row.endswith("Worse masks") for row in glance)
    ensemble, member, plain = (answers(page, run) for run in range(3))
    assert ensemble["Is the ensemble worth its cost?"].startswith("Yes, it has better masks")
    assert "saves only the mean of its folds" in member["Is the ensemble worth its cost?"]
    assert member["Is it better than out?"].startswith("Worse masks")
    assert plain["Is it better than out?"].startswith("Worse masks.") and "only masks" in str(plain)
    assert "Does its doubt follow the raters' disagreement?" in ensemble
    assert (
        "LSU: Lesion structural uncertainty" in ensemble["Does uncertainty find false lesions better than size does?"]
    )


def table_rows(page, within):
    """The text of each table row, with single spaces and plain minus signs."""
    rows = page.locator(f"{within} tr").all_text_contents()
    return [" ".join(row.replace("\N{MINUS SIGN}", "-").split()) for row in rows]


def test_every_number_is_in_the_row_of_its_measure(study, open_page):
    page = open_page(study[0] / "report/report.html")
    rows, text = table_rows(page, "section:not(#label1-differences)"), page.inner_text("body")
    metrics = fakes.table(study[0] / "report/metrics.csv").query("run == 'out' and value.abs() < inf")
    assert {"nsd", "hd95_mm_median", "ged", "volume_icc", "lesion_f1_matched", "mce_perfect"} <= set(metrics["metric"])
    for name, value in metrics[["metric", "value"]].itertuples(index=False):
        if name == "mce_voxels" or name.endswith(("_cases", "_infinite", "_left_out")):  # noted only where they matter
            continue
        measure = MEASURES[re.sub("_(sd|q1|q3|median|perfect|perfect_high|p_value|minus_size)$", "", name)]
        in_rows = " ".join(row for row in rows if re.match(rf"(\w+: )?{re.escape(measure.title)}", row))
        expected = 100 * value if MEASURES[name].style == "percent" and measure.style == "percent" else value
        shown = re.findall(r"(-?\d+(?:\.(\d+))?)", in_rows)
        assert any(float(number) == round(expected, len(decimals)) for number, decimals in shown if decimals) or (
            measure.style == "count" and f" {value:.0f} " in in_rows
        ), name
        assert measure.scores_a_ranking or measure.definition in text


def test_differences_have_a_sign_a_direction_and_a_mark(study, open_page):
    rows = table_rows(open_page(study[0] / "report/report.html"), "#label1-differences")
    dice = fakes.table(study[0] / "report/comparison.csv").query("run == 'm0' and metric == 'dice'").iloc[0]
    assert any(row.startswith(f"Dice, mean higher is better worse {dice['value']:.3f}") for row in rows)
    assert any(re.match(r"ECE lower is better (worse )?[+-][\d.]+ points", row) and "%" not in row for row in rows)


@pytest.mark.parametrize(
    ("name", "value", "difference", "text"),
    [
        ("ece", 0.123, False, "12.3%"),
        ("ece", 0.00041, False, "0.041%"),
        ("ece", 0.02, True, "+2.0 points"),
        ("dice", -0.0149, True, "\N{MINUS SIGN}0.015"),
        ("dice", 0, True, "0.000"),
        ("volume_difference_ml", 0.004, False, "+0.0040"),
        ("hd95_mm_median", np.inf, False, "infinite"),
        ("lesions", 1234, False, "1,234"),
        ("slope", np.nan, False, "n/a"),
    ],
)
def test_numbers_in_print(name, value, difference, text):
    assert str(printed(Estimate.exact(value), MEASURES[name], difference=difference)) == text


def test_a4_keeps_every_cell(study, open_page):
    page = open_page(study[0] / "report/report.html")
    cells = page.locator("td, th").all_text_contents()
    paper = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4")))
    printed_text = "".join("".join(sheet.extract_text() for sheet in paper.pages).replace("ﬁ", "fi").split())
    printed_text, position = printed_text.replace("ﬀ", "ff").replace("ﬂ", "fl"), 0
    assert len(cells) > 500
    for cell in cells:
        position = printed_text.index("".join(cell.split()), position)

    page.emulate_media(media="print")  # Chromium would shrink a page that is too wide, so the widths are checked too
    page.set_viewport_size({"width": round((210 - 28) / 25.4 * 96), "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_verdict_quotes_a_real_bin_and_a_command_that_runs(study, tmp_path, open_page, cli, monkeypatch, undrawn):
    root, members, _ = study
    monkeypatch.chdir(tmp_path)
    sharpened = {case: maps[0] ** 4 / (maps[0] ** 4 + (1 - maps[0]) ** 4) for case, maps in members.items()}
    run = fakes.make_stock_folder(tmp_path / "it's a $(run); <b>", sharpened, affine=AFFINE)
    for binning in ("width", "count"):
        output = tmp_path / binning
        page = open_page(
            nnunet_unc.write_report(run, root / "truth", output, cases=root / "cases.csv", binning=binning)
        )
        answer = answers(page)["Can its probabilities be believed?"]
        assert answer.startswith("Overconfident, beyond chance.")
        bins = fakes.table(output / "reliability.csv").query("region == 'candidates'").itertuples()
        sentence = (
            "of {0.voxels:,} voxels that it gave {0.mean_probability:.1%} on average, {0.reference_share:.1%} were"
        )
        assert any(sentence.format(row) in answer for row in bins)

    program, *arguments = shlex.split(page.inner_text("#summary pre"))
    assert program == "nnunet-unc" and run.name in arguments and "PATH_TO/cases.csv" in arguments
    assert "Replace each PATH_TO" in page.inner_text("#summary")
    assert "add --held-out" in page.inner_text("#summary") and "--held-out" not in arguments
    cli(*(argument.replace("PATH_TO", str(root)) for argument in arguments), "--held-out")
    nnunet_unc.apply(run, tmp_path / "calibrated", calibration="calibration.json")
    page = open_page(nnunet_unc.write_report([run, tmp_path / "calibrated"], root / "truth", tmp_path / "both"))
    calibrated = answers(page, 1)
    assert "etter probabilities" in calibrated[f"Is it better than {run.name}?"]
    assert "They promise 90%" in calibrated["Did its bounds hold?"]
    assert page.locator("#summary > li").nth(1).locator(".good").count() == 0, "it was fitted on these cases"
    marks = page.locator("#label1-differences td strong")
    assert "better" in marks.all_inner_texts() and not marks.and_(page.locator(".good")).count()
    assert not page.locator("#summary pre").count(), "the raw run has its calibration"
    assert "fitted on 12 of these cases" in page.inner_text(".notice")
    assert "Its calibration was fitted on 12 patients" in page.inner_text("#methods")
    again = page_text(run, root / "truth", tmp_path / "again")
    assert "-o calibration_2.json" in again, "calibrate would refuse the first name"
    assert "If these are your final test patients" in again


def test_equal_runs_and_few_patients_get_their_true_reasons(tmp_path, open_page, undrawn):
    maps = {case: fakes.blobs(seed=seed)[0] for seed, case in enumerate("ab")}
    runs = [fakes.make_stock_folder(tmp_path / name, maps) for name in ("one", "two")]
    page = open_page(nnunet_unc.write_report(runs, runs[0], tmp_path / "report"))
    assert "was tested" not in page.inner_text("#methods")
    second = answers(page, 1)
    assert second["Is it better than one?"].startswith("Cannot tell.")
    assert "Dice is the same" in second["Is it better than one?"]
    assert "takes 6 patients, and this rests on 2 patients" in second["Can its probabilities be believed?"]
    assert "None of its lesions is false" in second["Does uncertainty find false lesions better than size does?"]
    assert "validation folders" in second["What to do next?"]


def page_text(*arguments):
    return " ".join(nnunet_unc.write_report(*arguments).read_text("utf-8").split())


def test_a_model_that_finds_nothing_is_told_just_that(study, tmp_path, open_page, undrawn):
    root, members, _ = study
    run = fakes.make_stock_folder(tmp_path / "run", {case: 0.3 * members[case][0] for case in CASES}, affine=AFFINE)
    told = answers(open_page(nnunet_unc.write_report(run, root / "truth", tmp_path / "report")))
    assert list(told) == ["Can its probabilities be believed?", "What to do next?", "How good are its masks?"]
    assert told["Can its probabilities be believed?"].startswith("No, it finds nothing. All its masks are empty")
    assert "calibrat" not in told["What to do next?"]


def test_calibrating_is_not_advised_where_it_would_be_refused(study, tmp_path, cli, undrawn):
    root, members, _ = study
    maps = {case: members[case][0] for case in CASES[:6]}
    fakes.describe(tmp_path / "model")
    trained_on = fakes.make_stock_folder(tmp_path / "model/fold_all/validation", maps, affine=AFFINE)
    page = page_text(trained_on, root / "truth", tmp_path / "report")
    assert "can neither judge nor calibrate it" in page and "<pre>" not in page and "--out-of-fold" not in page

    damaged = fakes.make_stock_folder(tmp_path / "damaged", maps, affine=AFFINE)
    (damaged / "003.npz").write_bytes(b"")
    cli("report", "-i", damaged, "--reference", root / "truth", "-o", tmp_path / "second", status=1)
    page = (tmp_path / "second/report.html").read_text("utf-8")
    assert "Mend or remove the cases" in page and "<pre>" not in page


def test_calibrating_is_not_advised_where_it_cannot_help(study, tmp_path, undrawn):
    root = study[0]
    healthy = make_masks(tmp_path / "healthy", dict.fromkeys(CASES, np.zeros((10, 24, 22))))
    assert "<pre>" not in page_text(root / "out", healthy, tmp_path / "report")

    rng = np.random.default_rng(0)
    maps = {case: rng.uniform(0.05, 0.95, (10, 24, 22)) for case in CASES}
    truth = make_masks(tmp_path / "truth", {case: rng.random(p.shape) < p + 0.03 for case, p in maps.items()})
    run = fakes.make_stock_folder(tmp_path / "run", maps, affine=AFFINE)
    nnunet_unc.calibrate(run, truth, tmp_path / "fit.json", method="temperature")
    nnunet_unc.apply(run, tmp_path / "fitted", calibration=tmp_path / "fit.json")
    page = page_text(tmp_path / "fitted", truth, tmp_path / "second")
    assert "Slightly too low, beyond chance" in page and "calibrate again" not in page


def test_the_methods_name_a_test_that_has_no_intervals_beside_it(study, tmp_path, undrawn):
    root, members, _ = study
    run = fakes.make_stock_folder(tmp_path / "run", {case: members[case][0] for case in CASES[:6]}, affine=AFFINE)
    page = page_text(run, root / "truth", tmp_path / "report")
    assert "Calibration was tested" in page and "p-values too small" in page and "Gaffke" not in page
    assert "critical value: " in page


def test_any_bound_may_be_missing(study, tmp_path, undrawn, monkeypatch):
    root = study[0]
    keep_every_bound(monkeypatch)
    nnunet_unc.calibrate(root / "out", root / "truth", tmp_path / "fit.json", level=0.7, held_out=True)
    nnunet_unc.apply(root / "out", tmp_path / "fitted", calibration=tmp_path / "fit.json")

    def remove_bounds(case, *prefixes):
        def change(record):
            columns = record["tables"]["lesion"]["cases"]
            columns.update({name: [None] for name in columns if name.startswith(prefixes)})
            if "generous" in prefixes:
                record["files"] = [name for name in record["files"] if not name.startswith("generous")]

        fakes.edit_json(tmp_path / f"fitted/members/{case}.json", change)

    remove_bounds("000", "volume_low", "volume_high", "lesions_low", "lesions_high", "dice_low", "generous")
    remove_bounds("001", "volume_high")
    for case in CASES:
        remove_bounds(case, "lesions_low", "lesions_high")
    page = page_text(tmp_path / "fitted", root / "truth", tmp_path / "report")
    assert "Of 12 scans, 1 had no bound to judge: the calibration has none for such a mask" in page
    assert "Of the 11 scans with bounds, 1 had no volume interval; 11 had no interval for the number of lesions" in page
    assert "The Brier score of their mean" not in page and "report on the raw result" in page


def test_an_out_of_fold_calibration_leaves_the_masks_as_they_are(study, tmp_path, open_page, undrawn):
    root = study[0]
    nnunet_unc.calibrate(root / "out", root / "truth", tmp_path / "fit.json", method="platt")
    fakes.edit_json(tmp_path / "fit.json", lambda fit: fit.update(out_of_fold=True, rests_on="out_of_fold"))
    nnunet_unc.apply(root / "out", tmp_path / "fitted", calibration=tmp_path / "fit.json")
    page = open_page(nnunet_unc.write_report([root / "out", tmp_path / "fitted"], root / "truth", tmp_path / "report"))
    assert "Dice is the same" in answers(page, 1)["Is it better than out?"]
    assert "From one member to all 4, Dice changes" in answers(page, 1)["Is the ensemble worth its cost?"]
    methods = page.inner_text("#methods")
    assert re.search(
        r"applied to the mean of the members' logits\. Masks were cut at a raw probability of [\d.]+\. ", methods
    )


def test_a_failed_fold_qualifies_the_verdict(tmp_path, undrawn):
    maps = {f"c{seed}": fakes.blobs(5, (6, 12, 12), seed, offset=-2) for seed in range(8)}
    truth = fakes.make_stock_folder(tmp_path / "truth", {case: members[0] for case, members in maps.items()})
    for seed, members in enumerate(maps.values(), 99):
        members[4] = fakes.blobs(1, (6, 12, 12), seed, offset=-2)[0]
    nnunet_unc.combine(fakes.make_members(tmp_path, maps), tmp_path / "out")
    page = nnunet_unc.write_report(tmp_path / "out", truth, tmp_path / "report").read_text()
    assert "but a fold seems to have failed" in page and "m4 or train it again" in page and "<pre>" not in page


def test_plain_masks_get_no_empty_sections(study, tmp_path, open_page, undrawn):
    page = open_page(nnunet_unc.write_report(study[0] / LONG, study[0] / "truth", tmp_path))
    assert page.locator("nav a").all_inner_texts() == [
        "Overlap, surfaces and volume",
        "Finding lesions",
        "Examples",
        "Methods",
    ]
    assert not re.search("ECE|LSU|Heylen", page.inner_text("body"))
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == ["bland_altman_lesion", "examples_lesion"]


def test_many_labels_open_on_one_table(tmp_path, open_page, cli, undrawn):
    labels = {"background": 0, **{f"organ{number}": number for number in range(1, 8)}}
    reference = np.broadcast_to(np.arange(8)[:, None, None], (8, 2, 10)).copy()
    predicted = np.where(np.arange(10) < reference, 0, reference)  # each label loses more than the one before
    fakes.save(tmp_path / "truth/a.nii.gz", reference.astype(np.uint8))
    run = fakes.make_stock_folder(tmp_path / "run", {"a": np.equal.outer(np.arange(8), predicted)}, labels)
    page = open_page(nnunet_unc.write_report(run, tmp_path / "truth", tmp_path / "report"))
    rows = page.locator("table").first.locator("td:first-child").all_inner_texts()
    assert [row.split()[0] for row in rows] == [f"organ{number}" for number in range(7, 0, -1)]
    assert page.locator("h2").all_inner_texts() == [*(f"Label: organ{number}" for number in (7, 6, 5, 4)), "Methods"]
    assert len(list((tmp_path / "report").glob("calibration_*.png"))) == 4

    command = ("report", "-i", run, "--reference", tmp_path / "truth", "-o", tmp_path / "chosen", "--detail")
    assert "Choose --detail from: organ1," in cli(*command, "liver", status=2)
    cli(*command, "organ2")
    assert [path.name for path in (tmp_path / "chosen").glob("calibration_*.png")] == ["calibration_organ2.png"]


def test_one_cleared_label_does_not_make_all_green(tmp_path, open_page, undrawn):
    rng = np.random.default_rng(0)
    maps = {}
    for case in CASES:
        liver = rng.uniform(0.02, 0.98, (8, 40, 40))
        tumour = np.zeros_like(liver)
        reference = (rng.random(liver.shape) < liver).astype(np.uint8)
        if case == CASES[0]:
            liver[0, 0], tumour[0, 0], reference[0, 0] = 0, 0.7, 2
        maps[case] = [1 - liver - tumour, liver, tumour]
        fakes.save(tmp_path / f"truth/{case}.nii.gz", reference)
    run = fakes.make_stock_folder(tmp_path / "run", maps, fakes.CLASSES)
    page = open_page(nnunet_unc.write_report(run, tmp_path / "truth", tmp_path / "report"))
    tally = page.locator("#summary strong").first
    assert tally.inner_text() == "No miscalibration found for 1 label; cannot tell for 1 label."
    assert not tally.get_attribute("class")
    assert "and an ECE or ACE of 10% is ruled out" in page.inner_text("#summary")


def test_long_names_stay_within_a_figure():
    names = [f"Dataset501_MSFlair/{LONG}/{'x' * length}" for length in (1, 2, 150)]
    assert list(figures.short_names(names).values()) == ["…x", "…xx", "…" + "x" * 150]
    assert len(set(figures.short_names([LONG, f"{LONG}_2", f"2_{LONG}"]).values())) == 3
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    with figures.mpl.rc_context(figures._STYLE):
        figures.legend(figure, {name: axes.plot([0, 1])[0] for name in names})
        FigureCanvasAgg(figure).draw()
    box = figure.legends[0].get_window_extent()
    assert box.x0 >= 0 and box.x1 <= figure.bbox.x1


def test_names_stay_text(tmp_path, open_page):
    labels = {"background": 0, "<i>a/b $x$": 1}
    stock = fakes.make_stock_folder(
        tmp_path / "_<b>run", {"<b>x": fakes.blobs()[0], "=1+1": np.zeros((10, 24, 22))}, labels
    )
    (tmp_path / "cases.csv").write_text("case,patient,@site\n<b>x,1,=cmd\n=1+1,2,<b>y\n")
    page = open_page(
        nnunet_unc.write_report(stock, stock, tmp_path / "report", note="<b>note", cases=tmp_path / "cases.csv")
    )
    assert page.locator("i, b").count() == 0
    assert "Label: <i>a/b $x$" in page.inner_text("body") and "Dice leaves out 1 case" in page.inner_text("body")
    assert fakes.table(tmp_path / "report/cases.csv")["case"].tolist() == ["<b>x", "'=1+1"]
    assert set(fakes.table(tmp_path / "report/subgroups.csv")["subgroup"]) == {"'=cmd", "<b>y"}


def test_an_mce_on_a_nearly_empty_bin_is_flagged(tmp_path, undrawn):
    probability = np.zeros((4, 8, 8))
    probability[0, 0, :3] = 0.45
    stock = fakes.make_stock_folder(tmp_path / "run", {"a": probability})
    assert "nearly empty bin, of 3 voxel" in nnunet_unc.write_report(stock, stock, tmp_path / "report").read_text()
