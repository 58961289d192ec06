"""`explain` from folders to its page."""

import io
import logging
import re
import shutil
import unicodedata
import warnings

import fakes
import matplotlib
import numpy as np
import pandas as pd
import pypdf
import pytest
import SimpleITK as sitk

import nnunet_unc
from nnunet_unc.interpret.analysis import Analysis
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.glossary import describe
from nnunet_unc.interpret.location.structures import by_structure
from nnunet_unc.io.covariates import covariates
from nnunet_unc.report import explanation_figures as figures

SHAPE, AFFINE = (8, 30, 30), fakes.oblique((1, 1, 2))


def make_cases(root, split, cases, seed):
    """Nine lesions a case. The fainter a lesion, the fewer members find it."""
    rng, maps = np.random.default_rng(seed), {}
    for case in cases:
        image, members = 100 + rng.normal(0, 2, SHAPE), np.zeros((8, *SHAPE))
        for y, x in np.ndindex(3, 3):
            box = np.s_[2 : rng.integers(4, 7), 10 * y + 2 : 10 * y + rng.integers(5, 8), 10 * x + 2 : 10 * x + 6]
            votes = rng.integers(5, 9)
            image[box] += 10 * votes - 40
            members[:votes, *box] = 1
        maps[case] = members
        fakes.save(root / f"images{split}/{case}_0000.nii.gz", image.astype(np.float32), AFFINE)
        fakes.save(root / f"labels/{case}.nii.gz", np.roll(members[5], 1, 2).astype(np.uint8), AFFINE)
    nnunet_unc.combine(fakes.make_members(root / f"members{split}", maps, affine=AFFINE), root / split)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("explain")
    make_cases(root, "Tr", ["<b>x", "=1+1", "001", "NA", "e", "f"], 0)
    make_cases(root, "Ts", ["g", "h"], 1)
    rows = zip(["<b>x", "=1+1", "1", "NA", "e", "f", "g", "h"], "12345678", "mfmfmfmf", strict=True)
    (root / "cases.csv").write_text("Case;Patient;Age;Sex\n" + "".join(f"{c};p{n};4{n},5;{s}\n" for c, n, s in rows))
    options = {"test": root / "Ts", "reference": root / "labels", "cases": root / "cases.csv", "atlas": "none"}
    nnunet_unc.explain(root / "Tr", [root / "imagesTr", root / "imagesTs"], root / "out", seeds=2, **options)
    return root


@pytest.fixture
def features(root, tmp_path, cli):
    """Runs on the two test cases, which are too few to regress, and returns their features."""

    def run(*flags, result=root / "Ts", images=root / "imagesTs", atlas="none"):
        printed = cli(
            "explain", "--train", result, "--images", images, "-o", tmp_path / "out", "--atlas", atlas, *flags, status=2
        )
        assert "18 lesions of 2 patient(s)" in printed and not (tmp_path / "out/scores.csv").exists()
        return fakes.table(tmp_path / "out/features.csv")

    return run


def test_the_planted_cause_is_found(root):
    scores = fakes.table(root / "out/scores.csv").set_index(["feature_set", "split"])["r2"]
    assert len(scores) == 10 and scores["no_iou", "cv"] > 0.9 and scores["no_iou"].min() > scores["only_iou"].max()
    assert scores["size_and_features", "cv"] > 0.9 and scores["size"].max() < 0.1
    trend = fakes.table(root / "out/trends.csv").iloc[0]
    assert trend["family"] in ("intensity", "surroundings") and trend["coefficient"] < 0
    leading = fakes.table(root / "out/coefficients.csv").query("feature_set == 'no_iou'").iloc[0]
    assert leading["family"] in ("intensity", "surroundings") and leading["mean"] < 0
    table = fakes.table(root / "out/features.csv")
    assert list(table)[:4] == ["case", "label", "lesion", "original_shape_Elongation"]
    assert len(table.filter(like="original_").columns) == 107 and "MR0_original_glcm_Contrast" in table
    assert table.query("split == 'train'")["lsu"].tolist() == fakes.table(root / "Tr/lesions.csv")["lsu"].tolist()
    assert table.query("case == '001'")[["patient_age", "patient_sex=m"]].iloc[0].tolist() == [43.5, 1]
    assert "'=1+1" in set(table["case"])


def test_the_page(root, open_page):
    page = open_page(root / "out/report.html")
    summary, text = page.inner_text("#summary"), page.inner_text("body")
    assert text.index("LSU") == text.index("LSU (lesion structural uncertainty) is")
    assert "too few patients" in summary and "is lower where" in summary and "not causes" in summary
    assert "IoU" not in summary and "could not be checked" in text and "nnunet-unc review" in text
    assert re.search(r"\d{4}-\d\d-\d\d.*Tr: 8 member", page.inner_text("#about"), re.DOTALL)
    assert "and there are 6" in page.inner_text(".untested")
    assert page.locator(".gain tr").count() == 3 and page.locator(".scores tr").count() == 7
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 500)") == [True] * 4
    assert (
        page.evaluate("[...document.querySelectorAll('nav a')].map(a => !!document.querySelector(a.hash))")
        == [True] * 4
    )


def test_printing_keeps_every_cell(root, open_page):
    page = open_page(root / "out/report.html")
    sheets = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    printed = unicodedata.normalize("NFKC", "".join(sheet.extract_text() for sheet in sheets))
    rows = page.locator("tr").all_inner_texts()
    assert len(rows) > 15
    for row in rows:
        assert "".join(unicodedata.normalize("NFKC", row).split()) in "".join(printed.split())


def test_long_names_stay_within_the_figures():
    names = [
        f"Dataset501_MSFlair/nnUNetTrainerCheckpointSampling__nnUNetResEncUNetLPlans__3d_fullres/{n}" for n in "ab"
    ]
    feature = "T1_contrast_enhanced_wavelet-LLH_gldm_SmallDependenceHighGrayLevelEmphasis"
    trends = pd.DataFrame({"feature": [feature], "family": "texture", "coefficient": 0.1})
    structures = pd.DataFrame(
        {"structure": [feature], "lesions": 1234, "patients": 100, "mean": 0.3, "low": 0, "high": 1}
    )
    for draw, table in ((figures.trend_bars, trends), (figures.structure_means, structures)):
        with matplotlib.rc_context({"font.size": 9}):
            figure = draw(dict.fromkeys(names, table), "mean mutual information")
            figure.draw_without_rendering()
        box = figure.get_tightbbox()
        assert box.x0 >= 0 and box.x1 <= figure.get_figwidth() and box.y0 >= 0 and box.y1 <= figure.get_figheight()


def test_every_feature_has_a_meaning():
    tables = [nnunet_unc.lesion_radiomics(np.ones(shape), np.ones(shape)) for shape in ((2, 2), (2, 2, 2))]
    assert not [name for table in tables for name in table if "PyRadiomics" in describe(f"T1_a_{name}").meaning]


def test_features_are_those_of_the_arrays(root, features):
    image, lesions = fakes.load(root / "imagesTs/g_0000.nii.gz"), fakes.load(root / "Ts/lesions/lesion/g.nii.gz")
    inside = fakes.load(root / "labels/g.nii.gz") > 0
    scored = (image - image[inside].mean(dtype=float)) / image[inside].std(dtype=float)
    for flags, values, width in (
        (["--no-normalize", "--bin-width", 3], image, 3),
        (["--mask", root / "labels"], scored, 0.1),
    ):
        table = features("--paper", *flags).query("case == 'g'")
        expected = nnunet_unc.lesion_radiomics(values, lesions, spacing=(2, 1, 1), bin_width=width)
        np.testing.assert_allclose(table.filter(like="original_"), expected, rtol=1e-5, atol=1e-6)
        assert not len(table.filter(like="surroundings").columns)


def test_the_cache_serves_only_the_same_inputs(root, features, tmp_path, monkeypatch):
    images = shutil.copytree(root / "imagesTs", tmp_path / "images")
    first = features(images=images)
    with monkeypatch.context() as patch:
        patch.setattr("nnunet_unc.interpret.appearance.radiomics_table", None)
        pd.testing.assert_frame_equal(features(images=images), first)
    fakes.save(images / "g_0000.nii.gz", 300 - fakes.load(images / "g_0000.nii.gz"), AFFINE)
    changed = features(images=images)["MR0_surroundings_ShellContrast"] < 0
    assert changed.tolist() == [True] * 9 + [False] * 9


def test_the_cache_sees_every_input(tmp_path, monkeypatch):
    """After each change, a warm cache must give what an empty one gives, and that must differ from before."""
    monkeypatch.setattr("nnunet_unc.report.explanation.figure_files", lambda drawings, label: {})
    brain = np.pad(np.ones((6, 26, 26), np.uint8), [[1], [2], [2]])
    lesion = np.zeros((2, *SHAPE))
    lesion[:, 3:6, 4:9, 4:8] = 1
    members = fakes.make_members(tmp_path, {"a": lesion})
    for member in members:
        fakes.describe(member, dataset=fakes.dataset_json(channels=2))
    nnunet_unc.combine(members, tmp_path / "result")

    def write(name, voxels):
        """As a header and a .raw file. The header stays the same whatever the voxels are."""
        image = sitk.GetImageFromArray(voxels.astype(np.float32))
        image.SetDirection(np.diag([-1.0, -1, 1]).ravel())
        (tmp_path / name).parent.mkdir(exist_ok=True)
        sitk.WriteImage(image, tmp_path / name)

    def swap_channels():
        write("images/a_0000.mhd", head(2))
        write("images/a_0001.mhd", head(0))

    def head(seed):
        return brain * (100 + 10 * fakes.noise(SHAPE, seed))

    def run(cache):
        options = {"atlas": tmp_path / "atlas.mhd", "template": tmp_path / "template.mhd", "mask": tmp_path / "masks"}
        with pytest.raises(nnunet_unc.UserError, match="No regression"):
            nnunet_unc.explain(
                tmp_path / "result", tmp_path / "images", tmp_path / "out", in_mni=True, cache=cache, **options
            )
        return [(tmp_path / "out" / name).read_text() for name in ("features.csv", "registration.csv")]

    files = {"images/a_0000.mhd": head(0), "images/a_0001.mhd": head(1)}
    for name, voxels in (files | dict.fromkeys(("masks/a.mhd", "atlas.mhd", "template.mhd"), brain)).items():
        write(name, voxels)
    changes = [
        lambda: write("images/a_0001.mhd", head(2)),
        swap_channels,
        lambda: write("masks/a.mhd", brain * (np.arange(30) < 15)),
        lambda: write("atlas.mhd", 2 * brain),
        lambda: write("template.mhd", brain * (np.arange(30) < 20)),
    ]
    before = run(tmp_path / "cache")
    for number, change in enumerate(changes):
        change()
        after = run(tmp_path / "cache")
        assert after != before and after == run(tmp_path / f"empty{number}"), number
        before = after
    entries = set((tmp_path / "cache").glob("*.json"))
    fakes.edit_json(
        tmp_path / "result/plans.json", lambda plans: plans.update(image_reader_writer="SimpleITKIOWithReorient")
    )
    assert run(tmp_path / "cache") == before and len(set((tmp_path / "cache").glob("*.json")) - entries) == 2


def test_a_damaged_cache_entry_is_computed_again(tmp_path):
    cache = Cache.open(tmp_path)
    assert cache.get("key", lambda: [0.25]) == [0.25] == cache.get("key", None)
    (entry,) = tmp_path.glob("[!.]*.json")
    whole = entry.read_bytes()
    for damaged in (whole[:20], whole.replace(b"0.25", b"0.35"), b"null", b"{}", b"\xff\x00"):
        entry.write_bytes(damaged)
        assert cache.get("key", lambda: [0.25]) == [0.25] and entry.read_bytes() == whole


def test_edited_masks_and_missing_references_are_named(root, features, tmp_path, open_page):
    result, labels = (shutil.copytree(root / name, tmp_path / name) for name in ("Ts", "labels"))
    mask = fakes.load(result / "g.nii.gz")
    mask[1, 2:4, 2:4] = 1
    fakes.save(result / "g.nii.gz", mask, AFFINE)
    (labels / "h.nii.gz").unlink()
    table = features("--reference", labels, result=result)
    assert table.groupby("case")["iou_adj"].count().to_dict() == {"g": 9, "h": 0}
    page = open_page(tmp_path / "out/report.html")
    text = page.inner_text("body")
    assert "edited by hand (g)" in text and "1 of 2 case(s) have no reference (h)" in text
    assert page.locator("h2, h3").all_inner_texts() == ["What to do next", "Methods"]
    assert "elastic net" not in text and "coefficient" not in text


def test_a_failed_run_keeps_the_earlier_page(root, tmp_path, cli):
    out, images = (
        shutil.copytree(root / "out", tmp_path / "out"),
        shutil.copytree(root / "imagesTs", tmp_path / "images"),
    )
    before = fakes.contents(out)
    explain = ["explain", "--train", root / "Ts", "--images", images, "--atlas", "none", "-o", out]
    (images / "g_0000.nii.gz").write_bytes(b"damaged")
    assert "stays as it was" in cli(*explain, status=1)
    assert "no reference for any case" in cli(*explain, "--reference", root / "membersTr/m0", status=2)
    assert "is an input" in cli(*explain, "--atlas", "mni", "--transforms", out, status=2)
    assert before.items() <= fakes.contents(out).items()


def test_a_case_in_another_axis_order_gets_the_same_features(root, features, tmp_path):
    members = sorted(shutil.copytree(root / "membersTs", tmp_path / "members").iterdir())
    for member in members:
        fakes.reorient(member / "h.nii.gz", [[2, -1], [0, 1], [1, -1]])
        mask = fakes.load(member / "h.nii.gz").astype(np.float32)
        np.savez(member / "h.npz", probabilities=[1 - mask, mask])
    nnunet_unc.combine(members, tmp_path / "turned")
    expected, found = (
        features(result=result)
        .select_dtypes("number")
        .drop(columns="lesion")
        .sort_values("MR0_original_firstorder_Mean")
        for result in (root / "Ts", tmp_path / "turned")
    )
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    both = features("--reference", root / "labels", "--train", root / "Ts", tmp_path / "turned")
    straight, turned = (sorted(own["iou_adj"]) for _, own in both.groupby("run"))
    assert straight == turned and max(straight) > 0.5


def test_a_failed_registration_gives_no_location(features, tmp_path, open_page):
    table = features(atlas="mni").filter(like="location_")
    assert table.shape == (18, 18) and table.isna().all(axis=None)
    page = open_page(tmp_path / "out/report.html")
    assert "2 of 2 case(s) do not fit" in page.inner_text("body") and page.locator(".tiles img").count() == 2


def test_own_atlas_template_and_transforms(root, features, tmp_path):
    shifted = AFFINE.copy()
    shifted[:3, 3] += [30, 0, 0]
    halves = np.broadcast_to(1 + (np.arange(30) >= 10).astype(np.uint8), SHAPE)
    atlas, brain = fakes.save(tmp_path / "atlas.nii.gz", halves, shifted), np.pad(np.ones((6, 26, 26)), [[1], [2], [2]])
    images = tmp_path / "images"
    for case in "gh":
        fakes.save(images / f"{case}_0000.nii.gz", brain * fakes.load(root / f"imagesTs/{case}_0000.nii.gz"), AFFINE)
        sitk.WriteTransform(sitk.TranslationTransform(3, (30, 0, 0)), images / f"{case}.tfm")
    template = ["--template", fakes.save(tmp_path / "template.nii.gz", brain, shifted)]
    table = features(*template, "--transforms", images, atlas=atlas, images=images)
    assert table["structure"].value_counts().to_dict() == {"structure 2": 12, "structure 1": 6}
    assert fakes.table(tmp_path / "out/structures.csv")["lesions"].tolist() == [6, 12]
    assert features(*template, "--in-mni", atlas=atlas, images=images)["structure"].isna().all()


def test_a_structure_with_few_lesions_is_not_ranked():
    structures = ["one"] + ["low"] * 5 + ["high"] * 6 + ["one patient"] * 8 + [""]
    lesions = pd.DataFrame({"structure": structures, "patient": [*"abcdefghijkl", *"m" * 9]})
    lesions["lsu"] = lesions["structure"].map({"one": 1, "low": 0.2, "high": 0.5}).fillna(0.9)
    analysis = Analysis(
        run="", label="", target="lsu", rows=None, regression=None, messages=[], answer=None,
        structures=by_structure(lesions, "lsu"),
    )  # fmt: skip
    assert list(analysis.unranked_structures["structure"]) == ["one", "one patient"]
    labels = figures.structure_means({"run": analysis.ranked_structures}, "LSU").axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["high (6 lesions of 6 patients)", "low (5 lesions of 5 patients)"]


def test_the_process_is_left_as_it_was(root, tmp_path):
    pytest.importorskip("radiomics")
    (tmp_path / "p.yaml").write_text("featureClass: {glcm: [Contrast]}\nsetting: {geometryTolerance: 0.01}\n")

    def state():
        itk, logger = sitk.ProcessObject, logging.getLogger("radiomics")
        return (
            list(warnings.filters),
            (logger.level, list(logger.handlers)),
            (itk.GetGlobalDefaultNumberOfThreads(), itk.GetGlobalWarningDisplay()),
            (itk.GetGlobalDefaultCoordinateTolerance(), itk.GetGlobalDefaultDirectionTolerance()),
            str(np.random.get_state()),  # noqa: NPY002
        )

    before = state()
    with pytest.raises(nnunet_unc.UserError, match="No regression"):
        nnunet_unc.explain(
            root / "Ts", root / "imagesTs", tmp_path / "out", radiomics_params=tmp_path / "p.yaml", atlas="none"
        )
    assert state() == before


def test_pyradiomics_with_a_parameter_file(features, tmp_path):
    pytest.importorskip("radiomics")
    (tmp_path / "p.yaml").write_text(
        "imageType: {Original: {}}\nfeatureClass: {glcm: [Contrast]}\nsetting: {binWidth: 2}\n"
    )
    theirs = features("--radiomics-params", tmp_path / "p.yaml").filter(like="original_")
    pd.testing.assert_frame_equal(theirs, features("--no-normalize", "--bin-width", 2)[["MR0_original_glcm_Contrast"]])


def test_runs_side_by_side_with_one_member_and_a_bad_case(root, tmp_path, cli):
    images = shutil.copytree(root / "imagesTr", tmp_path / "images")
    (images / "f_0000.nii.gz").unlink()
    flags = ["--images", images, "-o", tmp_path / "out", "--atlas", "none", "--seeds", 1]
    printed = cli("explain", "--train", root / "Tr", root / "membersTr/m0", *flags, status=1)
    assert "f: --images has no f_0000" in printed and "One member has no LSU" in printed
    assert set(fakes.table(tmp_path / "out/features.csv")["run"].str[-2:]) == {"Tr", "m0"}


def test_one_member_to_fit_on_and_an_ensemble_to_test_on(root, tmp_path, cli):
    """As with out-of-fold predictions. That the test cases have an LSU does not help."""
    flags = ["--images", root / "imagesTr", root / "imagesTs", "--atlas", "none", "-o", tmp_path]
    printed = cli("explain", "--train", root / "membersTs/m0", "--test", root / "Tr", *flags, status=2)
    assert "One member has no LSU" in printed and "there are 18 lesions of 2 patient" in printed


def test_case_scale(tmp_path, monkeypatch):
    monkeypatch.setattr("nnunet_unc.interpret.regression.fit.MIN_ROWS", 15)
    make_cases(tmp_path, "Tr", [f"c{n:02d}" for n in range(15)], 2)
    nnunet_unc.explain(tmp_path / "Tr", tmp_path / "imagesTr", tmp_path / "out", atlas="none", scale="case", seeds=1)
    table, cases = fakes.table(tmp_path / "out/features.csv"), fakes.table(tmp_path / "Tr/cases.csv")
    np.testing.assert_allclose(table[["psu", "lesions", "lesion_volume"]], cases[["psu", "lesions", "volume_ml"]])
    assert fakes.table(tmp_path / "out/scores.csv").query("feature_set == 'no_iou'")["r2"].item() > 0.5


def test_what_is_refused(root, tmp_path, cli):
    images = shutil.copytree(root / "imagesTs", tmp_path / "images")
    base = [
        "explain",
        "--train",
        root / "Tr",
        "--images",
        root / "imagesTr",
        images,
        "--atlas",
        "none",
        "-o",
        tmp_path / "out",
    ]
    assert "in both --train and --test" in cli(*base, "--test", root / "Tr", status=2)
    (tmp_path / "cases.csv").write_text((root / "cases.csv").read_text().replace("p8", "P1"))
    assert "same patient" in cli(*base, "--test", root / "Ts", "--cases", tmp_path / "cases.csv", status=2)
    shutil.copy(root / "imagesTr/e_0000.nii.gz", images / "g_0000.nii.gz")
    assert "e in --train and g in --test have the same image" in cli(*base, "--test", root / "Ts", status=2)
    assert "Choose --target from" in cli(*base, "--target", "doubt", status=2)
    assert "is an input" in cli(*base, "--cache", images, status=2)
    assert "did not make" in cli(*base, "--cache", root / "labels", status=2)


def test_covariates():
    def read(*cells):
        return covariates({"x": dict(enumerate(cells))}, "cases.csv").fillna(-1).to_dict("list")

    assert read("1,5", "n/a", "3", "2e1") == {"patient_x": [1.5, 3, 20]}
    assert read(*"abcabc") == {f"patient_x={word}": [float(word == cell) for cell in "abcabc"] for word in "abc"}
    assert read("Ann", "Bo", "Cy") == {}
    for cells in (("41", "52", "60 years"), ("1,250", "980"), ("1,5", "2.5")):
        with pytest.raises(nnunet_unc.UserError, match="column 'x'"):
            read(*cells)


@pytest.mark.parametrize("scale", ["lesion", "case"])
def test_2d_images_classes_and_cases_without_lesions(scale, tmp_path, cli):
    maps = {f"c{n}": fakes.blobs(3, (1, 60, 60), n, -3 if n else -40) for n in range(6)}
    heads = {case: np.stack([1 - own, own, 0 * own], axis=1) for case, own in maps.items()}
    nnunet_unc.combine(fakes.make_members(tmp_path, heads, fakes.CLASSES), tmp_path / "result")
    images = fakes.make_images(tmp_path / "in", maps, shape=(1, 60, 60))
    explain = ["explain", "--train", tmp_path / "result", "--images", images, "-o", tmp_path / "out", "--scale", scale]
    assert "Pass --atlas none" in cli(*explain, status=2)
    printed = cli(*explain, "--atlas", "none", "--seeds", 1, "--target", "Mean_Entropy", status=2 * (scale == "case"))
    assert f"tumour: No regression: there are 0 {scale}s" in printed
    table = fakes.table(tmp_path / "out/features.csv")
    assert len(table) == len(fakes.table(tmp_path / f"result/{scale}s.csv")) and "original_shape2D_Perimeter" in table


def test_a_scan_of_one_slice_among_3d_scans_gets_3d_shapes(tmp_path, cli):
    maps = {"flat": np.zeros((2, 1, 12, 12)), "thick": np.zeros((2, 4, 12, 12)), "thicker": np.zeros((2, 5, 12, 12))}
    for case, members in maps.items():
        members[:, 0, 2:4, 2:9] = 1
        fakes.make_images(tmp_path / "in", [case], shape=members.shape[1:], affine=AFFINE)
    nnunet_unc.combine(fakes.make_members(tmp_path, maps, affine=AFFINE), tmp_path / "result")
    flags = ["--train", tmp_path / "result", "--images", tmp_path / "in", "--atlas", "none"]
    cli("explain", *flags, "-o", tmp_path / "out", status=2)
    shapes = fakes.table(tmp_path / "out/features.csv").filter(like="_shape")
    assert shapes.shape == (3, 14) and shapes["original_shape_VoxelVolume"].tolist() == pytest.approx([28] * 3)
    np.testing.assert_allclose(shapes.iloc[0], shapes.iloc[1])
