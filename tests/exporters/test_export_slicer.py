"""`export --format slicer`, read by slicerio and pynrrd, and the way back by `apply --edited`."""

import json
import shutil

import fakes
import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import slicerio
from PIL import Image

import nnunet_unc

SHAPE, AFFINE = (6, 20, 18), fakes.oblique((1, 1.5, 2))
SURE, RING, SPECK, CANDIDATE = np.s_[0:2, 1:6, 1:6], np.s_[3, 2:9, 2:9], np.s_[3, 15, 3:5], np.s_[4:6, 12:15, 10:14]


def members():
    """Lesion 1 is sure. Lesion 2, a ring of 24 voxels, and lesion 3 are doubtful, and so is one candidate."""
    maps = np.zeros((4, *SHAPE))
    maps[:, *SURE], maps[:3, *RING], maps[:3, *SPECK], maps[:1, *CANDIDATE] = 1, 0.9, 1, 1
    maps[:, 3, 3:8, 3:8] = 0
    return maps


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    root = tmp_path_factory.mktemp("slicer")
    cases = {"a": members(), "b é": members()[..., ::-1], "empty": 0 * members()}
    nnunet_unc.combine(fakes.make_members(root, cases, affine=AFFINE), root / "result")
    return root / "result"


@pytest.fixture
def exported(result, tmp_path, cli):
    cli("export", "-i", result, "--format", "slicer", "-o", tmp_path / "slicer")
    return tmp_path / "slicer"


def segments(path):
    """Each segment's voxels (z, y, x) by its name, as slicerio reads them."""
    content = slicerio.read_segmentation(str(path))
    layers = content["voxels"].T.reshape(*content["voxels"].T.shape[:3], -1)
    return {each["name"]: layers[..., each["layer"]] == each["labelValue"] for each in content["segments"]}


def edit(path, change):
    """Let `change` alter the voxels (z, y, x) and the header, and save them cropped, as Slicer does."""
    voxels, header = nrrd.read(str(path), index_order="C")
    change(voxels, header)
    header["space origin"] = header["space origin"] + header["space directions"][0]
    nrrd.write(str(path), voxels[:, :, 1:], header, index_order="C")


def test_doubtful_findings_have_segments_and_points_in_the_order_of_their_expected_error(exported, result):
    voxels, numbers = segments(exported / "a.seg.nrrd"), fakes.load(result / "lesions/lesion/a.nii.gz")
    assert list(voxels) == ["lesion", "lesion: doubtful 2", "lesion: candidate 1", "lesion: doubtful 3"]
    for name, number in (("lesion", 1), ("lesion: doubtful 2", 2), ("lesion: doubtful 3", 3)):
        assert np.array_equal(voxels[name], numbers == number)
    assert voxels["lesion: candidate 1"][CANDIDATE].all() and voxels["lesion: candidate 1"].sum() == 24
    content = slicerio.read_segmentation(str(exported / "a.seg.nrrd"))
    assert len({tuple(each["color"]) for each in content["segments"]}) == 3
    np.testing.assert_allclose(content["ijkToLPS"], np.diag([-1, -1, 1, 1]) @ AFFINE, atol=1e-5)

    markups = json.loads((exported / "a.mrk.json").read_text())
    (point_list,) = markups["markups"]
    assert "markups-schema" in markups["@schema"] and point_list["type"] == "Fiducial"
    assert point_list["coordinateSystem"] == "LPS" and len(point_list["controlPoints"]) == 3
    image = sitk.ReadImage(result / "a.nii.gz")
    for point, name in zip(point_list["controlPoints"], list(voxels)[1:], strict=True):
        assert point["label"] == name and voxels[name][image.TransformPhysicalPointToIndex(point["position"])[::-1]]
    assert "voxels 24, volume_ml 0.072, mean_probability 0.675" in point_list["controlPoints"][0]["description"]
    assert not segments(exported / "empty.seg.nrrd")["lesion"].any()


@pytest.mark.parametrize(("count", "names"), [(0, ["lesion"]), (1, ["lesion", "lesion: doubtful 2"])])
def test_the_number_of_segments_is_bounded(count, names, result, tmp_path):
    files = nnunet_unc.export(result, tmp_path, format="slicer", max_doubtful=count)
    assert sorted(path.name for path in files["a"]) == ["a.mrk.json", "a.seg.nrrd"]
    voxels = segments(tmp_path / "a.seg.nrrd")
    assert list(voxels) == names and np.array_equal(sum(voxels.values()), fakes.load(result / "a.nii.gz"))
    with pytest.raises(nnunet_unc.UserError, match="from 0 to 200"):
        nnunet_unc.export(result, tmp_path, format="slicer", max_doubtful=201)


def test_edits_come_back_and_the_tables_follow(exported, result, tmp_path, cli):
    def change(voxels, header):
        voxels[voxels == 2] = 0  # the ring is deleted
        header["Segment2_Name"] = "Lesion"  # the candidate is real
        voxels[0, 18, 16] = 1

    edit(exported / "a.seg.nrrd", change)
    (exported / "empty.seg.nrrd").unlink()
    assert "a.seg.nrrd was edited, and stays" in cli("export", "-i", result, "--format", "slicer", "-o", exported)
    apply = ["apply", "-i", result, "--edited", exported, "-o", tmp_path / "new"]
    cli(*apply)
    wanted = np.zeros(SHAPE)
    wanted[SURE] = wanted[SPECK] = wanted[CANDIDATE] = wanted[0, 18, 16] = 1
    assert np.array_equal(fakes.load(tmp_path / "new/a.nii.gz"), wanted)
    assert np.array_equal(fakes.load(tmp_path / "new/b é.nii.gz"), fakes.load(result / "b é.nii.gz"))
    lesions = fakes.table(tmp_path / "new/lesions.csv").query("case == 'a'")
    assert lesions["voxels"].tolist() == [50, 1, 2, 24] and lesions["votes"].tolist() == [4, 0, 3, 1]
    assert fakes.table(tmp_path / "new/cases.csv")["volume_ml"].tolist() == pytest.approx([0.231, 0.228, 0])
    new = nnunet_unc.open_result(tmp_path / "new")
    assert [new.case(name).edited for name in new.cases] == [True, False, False]

    edit(exported / "a.seg.nrrd", lambda voxels, _: voxels.fill(0))
    cli(*apply, "--overwrite")
    assert not fakes.load(tmp_path / "new/a.nii.gz").any()


def test_edits_that_would_be_lost_or_misplaced_are_refused(exported, result, tmp_path, cli):
    apply = ["apply", "-i", result, "--edited", exported, "-o", tmp_path / "new"]
    assert "on its own" in cli(*apply, "--threshold", 0.6, status=2)
    shutil.copy(exported / "a.seg.nrrd", exported / "Segmentation.seg.nrrd")
    assert "named after no case" in cli(*apply, status=2)
    (exported / "Segmentation.seg.nrrd").replace(exported / "empty.seg.nrrd")
    edit(exported / "a.seg.nrrd", lambda voxels, _: np.put(voxels, -1, 3))
    printed = cli(*apply, status=1)
    assert "'lesion: candidate 1' was painted in" in printed
    assert f"empty.seg.nrrd belongs to another scan than {result / 'empty.nii.gz'}" in printed


@pytest.mark.parametrize("labels", [{"background": 0, "l 1": 1, "L_1": 2, "a\\b: doubtful é": 3}, fakes.REGIONS])
def test_classes_and_regions_come_back_as_they_went(labels, tmp_path):
    heads = np.stack([fakes.blobs(3, SHAPE, seed, -1) for seed in range(len(labels))], axis=1)
    heads = heads[:, 1:] if labels is fakes.REGIONS else heads / heads.sum(axis=1, keepdims=True)
    nnunet_unc.combine(fakes.make_members(tmp_path, {"a": heads}, labels, AFFINE), tmp_path / "result")
    nnunet_unc.export(tmp_path / "result", tmp_path / "slicer", format="slicer", max_doubtful=200)
    nnunet_unc.apply(tmp_path / "result", tmp_path / "new", edited=tmp_path / "slicer")
    mask = fakes.load(tmp_path / "result/a.nii.gz")
    assert np.array_equal(fakes.load(tmp_path / "new/a.nii.gz"), mask)
    assert nrrd.read_header(str(tmp_path / "slicer/a.seg.nrrd"))["kinds"] == ["list", *["domain"] * 3]
    if labels is fakes.REGIONS:
        voxels = segments(tmp_path / "slicer/a.seg.nrrd")
        core = sum(voxels[name] for name in voxels if name.startswith("core") and "candidate" not in name)
        assert np.array_equal(core, mask >= 2)


def test_the_segmentation_lies_where_itk_puts_the_image(tmp_path):
    fakes.make_stock_folder(tmp_path / "masks", {"a": members()[0]})
    image = nibabel.load(fakes.save(tmp_path / "a.nii", members()[0].round().astype(np.uint8), AFFINE))
    image.set_sform(nibabel.affines.from_matvec(np.eye(3), [18, 0, 0]) @ AFFINE, "mni")
    nibabel.save(image, tmp_path / "masks/a.nii.gz")
    nnunet_unc.export(tmp_path / "masks", tmp_path / "slicer", format="slicer")
    ours, itk = sitk.ReadImage(tmp_path / "slicer/a.seg.nrrd"), sitk.ReadImage(tmp_path / "masks/a.nii.gz")
    assert ours.GetOrigin() == pytest.approx(itk.GetOrigin())
    nnunet_unc.apply(tmp_path / "masks", tmp_path / "new", edited=tmp_path / "slicer")
    assert np.array_equal(fakes.load(tmp_path / "new/a.nii.gz"), members()[0].round())


def test_a_picture_and_a_plain_mask(tmp_path):
    fakes.describe(tmp_path / "masks", fakes.plans_json("NaturalImage2DIO"), fakes.dataset_json(ending=".png"))
    mask = members()[0, 3].round().astype(np.uint8)
    Image.fromarray(mask).save(tmp_path / "masks/a.png")
    nnunet_unc.export(tmp_path / "masks", tmp_path / "slicer", format="slicer")
    ours = sitk.ReadImage(tmp_path / "slicer/a.seg.nrrd")
    assert np.array_equal(sitk.GetArrayFromImage(ours)[0], mask) and ours.GetDirection() == tuple(np.eye(3).ravel())
    nnunet_unc.apply(tmp_path / "masks", tmp_path / "new", edited=tmp_path / "slicer")
    assert np.array_equal(fakes.load(tmp_path / "new/a.png")[...], mask)


def test_the_ignore_label_survives_and_a_value_of_no_region_is_refused(tmp_path):
    description = fakes.dataset_json({"background": 0, "whole": [1, 2, 3], "core": [2], "ignore": 4})
    fakes.describe(tmp_path / "masks", dataset=description | {"regions_class_order": [1, 2]})
    mask = np.random.default_rng(0).choice(np.array([0, 1, 2, 4], np.uint8), SHAPE)
    fakes.save(tmp_path / "masks/a.nii.gz", mask, AFFINE)
    fakes.save(tmp_path / "masks/b.nii.gz", mask.clip(0, 3), AFFINE)
    with pytest.raises(nnunet_unc.CasesFailedError, match="b holds the value 3"):
        nnunet_unc.export(tmp_path / "masks", tmp_path / "slicer", format="slicer")
    assert np.array_equal(segments(tmp_path / "slicer/a.seg.nrrd")["ignore"], mask == 4)
    nnunet_unc.apply(tmp_path / "masks", tmp_path / "new", edited=tmp_path / "slicer")
    assert np.array_equal(fakes.load(tmp_path / "new/a.nii.gz"), mask)
