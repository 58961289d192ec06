"""`audit` from folders to its table and its page."""

import json
import shutil

import browsers
import fakes
import numpy as np
import PIL.Image
import pytest

import nnunet_unc
from nnunet_unc.errors import CasesFailedError, UserError
from nnunet_unc.lesions.masks import LesionOptions
from nnunet_unc.workflows import audit as workflow

SHAPE = (8, 30, 28)
AFFINE = np.diag([1.0, 1, 3, 1])
ODD = "=1+1 <b>&amp;"
CASES = ["gap", ODD, *(f"good{number}" for number in range(6))]
LABEL = "</script><i>x"
LABELS = {"background": 0, LABEL: 1}
BLUE = (0x56, 0xB4, 0xE9)
ORANGE = (0xFF, 0x9F, 0x1C)


def lesion(case):
    mask = np.zeros(SHAPE, np.uint8)
    mask[1:7, 5 : 13 + CASES.index(case) % 3, 3:11] = 1
    return mask


def make_validation(model, probabilities, labels=LABELS, folds=(0, 1)):
    """A model folder whose folds have validated the cases in turn."""
    fakes.describe(model, dataset=fakes.dataset_json(labels))
    for index, fold in enumerate(folds):
        share = dict(list(probabilities.items())[index :: len(folds)])
        folder = fakes.make_stock_folder(model / f"fold_{fold}" / "validation", share, labels, AFFINE)
        for description in folder.glob("*.json"):
            description.unlink()
    return model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The reference of `gap` lacks its fourth slice, and that of ODD is flipped along x."""
    root = tmp_path_factory.mktemp("Confidential")
    make_validation(root / "model", {case: 0.9 * lesion(case) for case in CASES})
    references = {case: lesion(case) for case in CASES}
    references["gap"][3] = 0
    references[ODD] = references[ODD][:, :, ::-1]
    for case, reference in references.items():
        fakes.save(root / "labelsTr" / f"{case}.nii.gz", reference, AFFINE)
    fakes.make_images(root / "imagesTr", CASES, shape=SHAPE, affine=AFFINE)
    return root


@pytest.fixture(scope="module")
def table(root):
    return nnunet_unc.audit(root / "model", root / "labelsTr", root / "out", images=root / "imagesTr", note="<u>Note")


@pytest.fixture
def reader(browser):
    with browsers.chromium(browser) as reader:
        yield reader
        reader.leave()


def run(root, output, **options):
    options = {"result": root / "model", "reference": root / "labelsTr", "images": root / "imagesTr"} | options
    return nnunet_unc.audit(output=output, **options)


def page_of(output):
    return (output / "audit.html").read_text("utf-8")


def columns_of(reader, colour):
    """The mean column, as a share of the width, of the large picture's pixels that have a colour. None without any."""
    code = """const canvas = document.getElementById("main-view");
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const columns = [];
        for (let at = 0; at < data.length; at += 4) {
          if (arguments[0].every((value, band) => data[at + band] === value)) columns.push((at / 4) % canvas.width);
        }
        return columns.length ? columns.reduce((a, b) => a + b) / columns.length / canvas.width : null;"""
    return reader.js(code, list(colour))


def test_the_table_by_hand(root, table):
    assert list(table.columns[:4]) == ["case", "label", "suspicion", "finding"]
    assert list(table["case"][:2]) == [ODD, "gap"]
    assert list(table["finding"]) == ["flipped", "missing_slice"] + [""] * 6
    assert list(table["dice"]) == pytest.approx([0, 10 / 11] + [1] * 6)
    assert list(table.loc[1, ["reference_voxels", "predicted_voxels"]]) == [5 * 64, 6 * 64]
    assert table["reason"][0] == "Flipping it along x takes the soft Dice from 0.00 to 0.95."  # 1.8 / 1.9
    assert table["reason"][1] == "Filling slice 4 along z takes the soft Dice from 0.87 to 0.95."  # 9 / 10.4
    written = fakes.table(root / "out/audit.csv")
    assert written["case"][0] == f"'{ODD}"
    assert list(written["suspicion"]) == pytest.approx(sorted(table["suspicion"], reverse=True))


def test_the_page_shows_each_mask_where_it_is(root, table, reader):
    reader.open(root / "out/audit.html")
    assert reader.column("rows", "Case") == list(table["case"])
    assert reader.text("#heading") == f"{ODD}, {LABEL}"
    assert reader.texts(".notice") == ["<u>Note"]
    assert reader.text("#summary") == "2 of 8 cases suspect"
    assert reader.texts("#outline-legend span") == ["reference", "prediction"]
    assert columns_of(reader, BLUE) < 0.4 < 0.6 < columns_of(reader, ORANGE), "high x is the patient's right"

    reader.press("ArrowDown")
    assert reader.text("#finding") == "missing slice:"
    assert reader.js("return document.getElementById('slice').value") == "4"
    assert columns_of(reader, ORANGE) and not columns_of(reader, BLUE)
    reader.press("PageDown", "2")
    assert columns_of(reader, BLUE)
    assert reader.text("#bar span:first-child") == "probability 0"

    reader.press("ArrowDown")
    assert reader.text("#reason") == "It is not suspect, but may still be wrong."
    assert reader.column("rows", "Suspicion") == [f"{value:.2f}" for value in table["suspicion"]]

    reader.sort_by("rows", "Dice")
    reader.sort_by("rows", "Dice")
    assert reader.column("rows", "Case")[-2:] == ["gap", ODD]
    reader.write("#search", "flip")
    assert reader.column("rows", "Case") == [ODD]


def test_the_command_changes_no_input_and_names_no_path(root, table, tmp_path, cli):
    before = fakes.contents(root)
    flags = ["--reference", root / "labelsTr", "--images", root / "imagesTr", "-o", tmp_path / "out", "-np", 1]
    printed = cli("audit", "-i", *root.glob("model/fold_*/validation"), *flags, "--top", 2)
    assert "audit.html" in printed
    assert fakes.contents(root) == before
    assert (tmp_path / "out/audit.csv").read_bytes() == (root / "out/audit.csv").read_bytes()
    page = page_of(tmp_path / "out")
    assert "the first 2 are shown" in page
    assert "good" not in page.partition('id="data"')[2].partition("</script>")[0]
    assert "Confidential" not in page


def test_large_images_shorten_the_page_unless_top_is_given(root, tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_SHOWN_VOXELS", 3 * np.prod(SHAPE))
    run(root, tmp_path, top=5)
    assert "the first 5 are shown" in page_of(tmp_path)
    pictures = set((tmp_path / "pictures").iterdir())
    assert len(run(root, tmp_path)) == len(CASES)
    assert "the first 3 are shown" in page_of(tmp_path)
    assert set((tmp_path / "pictures").iterdir()) < pictures


def test_plain_masks_without_images(root, tmp_path, reader, caplog):
    model = shutil.copytree(root / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.npz"))
    table = run(root, tmp_path / "out", result=model, images=None)
    assert set(zip(table["case"][:2], table["finding"][:2], strict=True)) == {
        (ODD, "flipped"),
        ("gap", "missing_slice"),
    }
    assert "no probabilities" in caplog.text and "8 case(s) are shown without their image" in caplog.text
    reader.open(tmp_path / "out/audit.html")
    assert "--images" in reader.text("#problem")
    assert columns_of(reader, ORANGE)


def test_our_own_result_gives_the_same_findings(root, table, tmp_path):
    nnunet_unc.combine([root / "model"], tmp_path / "combined")
    ours = run(root, tmp_path / "out", result=tmp_path / "combined")
    assert ours.drop(columns="suspicion").equals(table.drop(columns="suspicion"))


def test_predictions_that_may_have_seen_their_labels_are_refused(root, tmp_path):
    probabilities = {case: 0.9 * lesion(case) for case in CASES}
    seen = make_validation(tmp_path / "model", probabilities, folds=["all"])
    with pytest.raises(UserError, match="were trained on"):
        run(root, tmp_path / "out", result=seen, held_out=True)
    unknown = fakes.make_stock_folder(tmp_path / "stock", probabilities, LABELS, AFFINE)
    with pytest.raises(UserError, match="pass --held-out"):
        run(root, tmp_path / "out", result=unknown)
    with pytest.raises(UserError, match="both the predictions and the references"):
        run(root, tmp_path / "out", result=unknown, reference=unknown, held_out=True)
    with pytest.raises(UserError, match="different runs"):
        run(root, tmp_path / "out", result=[unknown, root / "model"], held_out=True)
    assert not (tmp_path / "out").exists()
    assert run(root, tmp_path / "out", result=unknown, held_out=True)["finding"][0] == "flipped"
    assert "8 of these cases was stated with --held-out, not checked" in page_of(tmp_path / "out")


def test_a_fold_that_was_validated_on_its_training_cases_is_refused(root, tmp_path):
    model = shutil.copytree(root / "model", tmp_path / "model")
    splits = [{"train": CASES[1::2], "val": CASES[::2]}, {"train": CASES[::2], "val": CASES[1::2]}]
    (model / "splits_final.json").write_text(json.dumps(splits))
    run(root, tmp_path / "out", result=model, top=1)
    splits[0]["train"].append("gap")
    (model / "splits_final.json").write_text(json.dumps(splits))
    with pytest.raises(UserError, match="both trained and validated on gap, so"):
        run(root, tmp_path / "out", result=model, held_out=True)


def test_a_reviewed_or_calibrated_result_is_refused(root, tmp_path):
    nnunet_unc.combine([root / "model"], tmp_path / "raw")
    (tmp_path / "decisions.csv").write_text(f"case,label,kind,number,decision\ngap,{LABEL},lesion,1,reject\n")
    nnunet_unc.apply(tmp_path / "raw", tmp_path / "reviewed", decisions=tmp_path / "decisions.csv")
    nnunet_unc.calibrate(tmp_path / "raw", root / "labelsTr", tmp_path / "calibration.json")
    nnunet_unc.apply(tmp_path / "raw", tmp_path / "calibrated", calibration=tmp_path / "calibration.json")
    for name, cause in (("reviewed", "a reader's decisions"), ("calibrated", "a calibration")):
        with pytest.raises(UserError, match=f"was made with {cause}"):
            run(root, tmp_path / "out", result=tmp_path / name, held_out=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["stock", "ours", "applied", "ours without probabilities"])
def test_a_prediction_that_was_edited_to_match_its_reference_does_not_clear_it(root, tmp_path, kind):
    ignored = shutil.ignore_patterns("*.npz") if kind == "ours without probabilities" else None
    result = shutil.copytree(root / "model", tmp_path / "model", ignore=ignored)
    mask = result / "fold_0/validation/gap.nii.gz"
    if kind != "stock":
        nnunet_unc.combine([result], tmp_path / "ours")
        result = tmp_path / "ours"
        mask = result / "gap.nii.gz"
    shutil.copyfile(root / "labelsTr/gap.nii.gz", mask)
    if kind == "applied":
        nnunet_unc.apply(result, tmp_path / "applied")
        result = tmp_path / "applied"
    with pytest.raises(CasesFailedError, match=r"gap\.nii\.gz was edited"):
        run(root, tmp_path / "out", result=result, top=1)
    assert len(fakes.table(tmp_path / "out/audit.csv")) == len(CASES) - 1


def test_the_page_says_what_the_options_of_a_result_hide(tmp_path):
    heads = np.stack([1 - 0.9 * lesion("gap"), 0.9 * lesion("gap"), np.zeros(SHAPE)])
    make_validation(tmp_path / "model", {"a": heads}, fakes.CLASSES, folds=[0])
    fakes.save(tmp_path / "labelsTr/a.nii.gz", lesion("gap"), AFFINE)
    fakes.save(tmp_path / "organs/a.nii.gz", np.ones(SHAPE, np.uint8), AFFINE)
    options = {"labels": ["liver"], "lesions": LesionOptions(min_lesion_voxels=3), "mask": tmp_path / "organs"}
    nnunet_unc.combine([tmp_path / "model"], tmp_path / "ours", **options)
    assert list(run(tmp_path, tmp_path / "out", result=tmp_path / "ours", images=None)["label"]) == ["liver"]
    for words in ("were not audited: tumour.", "made with --mask", "fewer than 3 voxels"):
        assert words in page_of(tmp_path / "out")


@pytest.mark.parametrize(("image_reader", "is_named"), [("SimpleITKIO", True), ("NibabelIOWithReorient", False)])
def test_a_reference_in_another_axis_order_is_named_if_nnunet_misreads_it(root, tmp_path, image_reader, is_named):
    model = shutil.copytree(root / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.npz"))
    fakes.describe(model, fakes.plans_json(image_reader), fakes.dataset_json(LABELS))
    references = shutil.copytree(root / "labelsTr", tmp_path / "labelsTr")
    fakes.reorient(references / "good1.nii.gz", [[0, -1], [1, 1], [2, 1]])
    table = run(root, tmp_path / "out", result=model, reference=references, top=1)
    assert table.set_index("case").loc["good1", "dice"] == 1
    assert ("another axis order than their images: good1." in page_of(tmp_path / "out")) == is_named


def test_a_case_that_is_too_large_for_the_page_is_named_on_it(root, tmp_path, monkeypatch):
    monkeypatch.setattr(workflow, "MAX_VOXELS", 100)
    run(root, tmp_path, top=2)
    assert "2 case(s) have more than 100 voxels, so only audit.csv lists them" in page_of(tmp_path)


def test_a_corrected_label_is_cleared_by_a_rerun(root, table, tmp_path):
    output = shutil.copytree(root / "out", tmp_path / "out")
    references = shutil.copytree(root / "labelsTr", tmp_path / "labelsTr")
    fakes.save(references / "gap.nii.gz", lesion("gap").astype(np.float32), AFFINE)
    run(root, output, reference=references)
    assert list(fakes.table(output / "audit.csv")["finding"].dropna()) == ["flipped"]
    assert "1 of 8 cases suspect" in page_of(output)


def test_bad_arguments(root, tmp_path):
    with pytest.raises(UserError, match=r"has no image like .* Check --images"):
        run(root, tmp_path / "out", images=fakes.make_images(tmp_path / "others"))
    with pytest.raises(UserError, match="is an input"):
        run(root, root / "labelsTr")
    with pytest.raises(UserError, match="did not make"):
        run(root, tmp_path / "others")
    with pytest.raises(UserError, match="Raise --top"):
        run(root, tmp_path / "out", top=0)


def test_references_that_were_not_audited_are_named_and_the_fuller_page_is_kept(root, table, tmp_path):
    output = shutil.copytree(root / "out", tmp_path / "out")
    references = shutil.copytree(root / "labelsTr", tmp_path / "labelsTr")
    fakes.save(references / "good0.nii.gz", 7 * lesion("good0"), AFFINE)
    fakes.save(references / "added.nii.gz", lesion("good0"), AFFINE)
    (references / "good1.nii.gz").unlink()
    with pytest.raises(CasesFailedError, match="holds the values 7"):
        run(root, output, reference=references)
    page = page_of(output)
    assert "since they failed: good0" in page and "since they have no prediction: added" in page
    assert "have no reference: good1" in page
    assert len(fakes.table(output / "audit.csv")) == len(CASES) - 2
    assert [len(fakes.table(path)) for path in output.glob("set_aside/*/audit.csv")] == [len(CASES)]


def test_what_was_not_annotated_is_not_missing(tmp_path):
    labels = fakes.LESION | {"ignore": 2}
    make_validation(tmp_path / "model", {case: 0.9 * lesion(case) for case in CASES}, labels)
    references = {case: lesion(case) for case in CASES}
    references["good0"][3] = 2
    references["good1"][:, :20] = 2
    references["gap"][3] = 0
    for case, reference in references.items():
        fakes.save(tmp_path / "labelsTr" / f"{case}.nii.gz", reference, AFFINE)
    table = run(tmp_path, tmp_path / "out", images=None).set_index("case")
    assert list(table.index[table["reason"] != ""]) == ["gap"]
    assert list(table.loc[["good0", "good1"], "predicted_voxels"]) == [5 * 80, 0]


def test_regions(tmp_path, reader):
    mask = np.zeros(SHAPE, np.uint8)
    for value, margin in enumerate((4, 8, 11), 1):
        mask[2:6, margin:-margin, margin:-margin] = value
    heads = [0.9 * (mask >= value) for value in (1, 2, 3)]
    make_validation(tmp_path / "model", dict.fromkeys("ab", heads), fakes.REGIONS)
    fakes.save(tmp_path / "labelsTr/a.nii.gz", mask, AFFINE)
    fakes.save(tmp_path / "labelsTr/b.nii.gz", np.uint8([0, 1, 3, 2])[mask], AFFINE)
    table = run(tmp_path, tmp_path / "out", images=None)
    assert list(table.loc[0, ["case", "label", "finding"]]) == ["b", "enhancing", "swapped_labels"]
    assert table["reason"][0].startswith("Swapping the values 2 and 3")
    assert list(table["finding"][1:]) == [""] * 5
    assert reader.open(tmp_path / "out/audit.html").texts("#outline-legend span")[-1] == "other labels"


def test_colour_pictures(tmp_path, reader):
    fakes.describe(
        tmp_path / "stock", fakes.plans_json("NaturalImage2DIO"), fakes.dataset_json(channels=3, ending=".png")
    )
    mask = lesion("gap")[2]
    pictures = {
        "stock/a.png": mask,
        "labelsTr/a.png": 255 * np.roll(mask, 5, 1),
        "imagesTr/a_0000.png": np.full((*mask.shape, 3), (200, 0, 90), np.uint8),
    }
    for name, picture in pictures.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        PIL.Image.fromarray(picture).save(tmp_path / name)
    table = run(tmp_path, tmp_path / "out", result=tmp_path / "stock", held_out=True)
    assert table["reason"][0].startswith("Shifting it by (-5, 0, 0) voxels")
    reader.open(tmp_path / "out/audit.html")
    assert reader.texts("#channel option") == ["colour"]
    assert columns_of(reader, ORANGE) < columns_of(reader, BLUE)
