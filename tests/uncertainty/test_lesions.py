"""Lesion and case uncertainty against the paper's code and a literal implementation, and `apply`."""

import itertools

import fakes
import numpy as np
import oracles
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import entr, softmax

import nnunet_unc
from nnunet_unc import LesionOptions, UserError, lesion_uncertainty

AGREEMENT = ["lsu", "votes", "volume_cv"]


def test_equals_the_papers_code(real_data):
    stored = np.load(real_data / "lesion_answers" / "ensemble.npz")
    expected = pd.read_csv(real_data / "lesion_answers" / "expected.csv")
    found = lesion_uncertainty(
        stored["members"] / 255, threshold=0.55, min_lesion_voxels=3, reference=stored["reference"]
    )
    assert len(found.lesions) == 88
    ours = found.lesions.loc[found.lesion_map[expected["z"], expected["y"], expected["x"]]]
    columns = list(expected)[3:]
    np.testing.assert_allclose(ours[columns].astype(float), expected[columns], atol=1e-6, rtol=0)


def check_literally(lesions, candidates, case, masks, ensemble, connectivity=18, smallest=1):
    """`masks` are the members' and `ensemble` the ensemble's, before small components are dropped."""
    members = [oracles.components(mask, connectivity, smallest) for mask in masks]
    found = oracles.components(ensemble, connectivity, smallest)
    whole, *each = (oracles.union(parts, ensemble.shape) for parts in [found, *members])
    unmatched = oracles.union([p for parts in members for p in parts if not (p & whole).any()], ensemble.shape)
    for table, parts in ((lesions, found), (candidates, oracles.components(unmatched, connectivity))):
        assert table["voxels"].tolist() == [part.sum() for part in parts]
        expected = np.reshape([oracles.agreement(part, members) for part in parts], (-1, 3))
        np.testing.assert_allclose(table[AGREEMENT].astype(float), expected, atol=1e-9)
    assert case["psu"] == pytest.approx(1 - np.mean([oracles.iou(whole, mask) for mask in each]))
    overlaps = [oracles.iou(a, b) for a, b in itertools.combinations(each, 2)]
    assert case["pairwise_dice"] == pytest.approx(np.mean([2 * iou / (1 + iou) for iou in overlaps]))
    return found, each


@given(
    st.integers(0, 999), st.integers(2, 5), st.sampled_from([6, 18, 26]), st.integers(1, 4), st.floats(0.1, 0.9),
    st.sampled_from([(6, 9, 8), (1, 14, 13)]), st.sampled_from([-30, -3, -1, 30]),
)  # fmt: skip
def test_equals_a_literal_implementation(seed, count, connectivity, smallest, threshold, shape, offset):
    members, reference = (
        fakes.blobs(count, shape, seed, offset),
        fakes.noise(shape, seed + 1) + fakes.noise(shape, seed, 1.2) > 1.2,
    )
    found = lesion_uncertainty(
        members, threshold=threshold, connectivity=connectivity, min_lesion_voxels=smallest, reference=reference
    )
    lesions, _ = check_literally(
        found.lesions,
        found.candidates,
        found.case,
        members > threshold,
        members.mean(axis=0) > threshold,
        connectivity,
        smallest,
    )
    truth, mean = oracles.components(reference, connectivity), members.astype(float).mean(axis=0)
    for number, lesion in enumerate(lesions, 1):
        row = found.lesions.loc[number]
        np.testing.assert_array_equal(found.lesion_map == number, lesion)
        assert row["iou_adj"] == pytest.approx(oracles.adjusted_iou(lesion, lesions, truth))
        assert row["iou_max"] == pytest.approx(max([oracles.iou(lesion, part) for part in truth], default=0))
        assert row["mean_entropy"] == pytest.approx((entr(mean) + entr(1 - mean))[lesion].mean(), abs=2e-6)
        assert row["mean_variance"] == pytest.approx(members.var(axis=0)[lesion].mean(), abs=1e-6)


def test_split_merged_and_barely_touching_lesions():
    reference = np.array([[1] * 5 + [0] + [1, 0, 1] + [0] + [1] * 12 + [0, 0, 0]])
    predicted = np.array([[1, 1, 0, 1, 1] + [0] + [1, 1, 1] + [0] + [1] + [0] * 11 + [0, 1, 0]], float)
    table = lesion_uncertainty([predicted, predicted], reference=reference).lesions
    np.testing.assert_allclose(table["iou_adj"], [2 / 3, 2 / 3, 2 / 3, 1 / 12, 0])
    np.testing.assert_allclose(table["iou_max"], [2 / 5, 2 / 5, 1 / 3, 1 / 12, 0])
    assert table["outcome"].tolist() == ["true_positive"] * 3 + ["under_segmented", "false_positive"]
    assert not table["lsu"].any()


def test_array_input_is_checked():
    for members, message in (([np.ones((2, 2))], "two members"), ([np.full((2, 2), 255)] * 2, r"in \[0, 1\]")):
        with pytest.raises(UserError, match=message):
            lesion_uncertainty(members)


def rows(folder, label):
    tables = [
        fakes.table(folder / f"{name}.csv").query(f"label == {label!r} and case == 'a'")
        for name in ("lesions", "candidates", "cases")
    ]
    return tables[0], tables[1], tables[2].iloc[0]


def test_result_folder_tables(tmp_path):
    members, affine = fakes.blobs(5), fakes.oblique((0.9, 1.1, 3))
    folders = fakes.make_members(tmp_path, {"a": members, "empty": 0 * members}, affine=affine)
    nnunet_unc.combine(folders, out := tmp_path / "out", lesions=LesionOptions(0.55, 6, 3))
    lesions, candidates, case = rows(out, "lesion")
    parts, each = check_literally(lesions, candidates, case, members > 0.55, members.mean(axis=0) > 0.55, 6, 3)
    assert len(parts) > 3 and len(candidates) > 1
    np.testing.assert_array_equal(fakes.load(out / "a.nii.gz"), oracles.union(parts, members[0].shape))
    centres = [affine[:3] @ [*np.argwhere(part).mean(axis=0)[::-1], 1] for part in parts]
    np.testing.assert_allclose(lesions[["x", "y", "z"]], centres, atol=1e-4)
    np.testing.assert_allclose(lesions["volume_ml"], lesions["voxels"] * 0.00297, rtol=1e-6)
    np.testing.assert_allclose(
        lesions["mean_probability"], [members.mean(axis=0)[part].mean() for part in parts], atol=5e-4
    )
    assert case["volume_sd_ml"] == pytest.approx(np.std([mask.sum() * 0.00297 for mask in each]))
    empty = fakes.table(out / "cases.csv").set_index("case").loc["empty"]
    assert empty[["lesions", "volume_ml", "psu", "pairwise_dice"]].tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("classes", [3, 30])
def test_exclusive_classes_use_each_members_argmax(classes, tmp_path):
    """With 30 classes a winner can lie below the 0.05 from which members are stored."""
    logits = np.array(
        [
            [fakes.noise((4, 9, 9), c) + 0.5 * fakes.noise((4, 9, 9), 99 * m + c + 50) for c in range(classes)]
            for m in range(3)
        ]
    )
    stack = softmax(logits * (2 if classes == 3 else 0.1), axis=1)
    labels = {"background": 0} | {f"c{c}": c for c in range(1, classes)}
    folders = fakes.make_members(tmp_path, {"a": stack}, labels)
    nnunet_unc.combine(folders, tmp_path / "out", labels=["c2"])
    check_literally(*rows(tmp_path / "out", "c2"), stack.argmax(axis=1) == 2, stack.mean(axis=0).argmax(axis=0) == 2)
    with pytest.raises(UserError, match="threshold does not apply"):
        nnunet_unc.combine(folders, tmp_path / "x", lesions=LesionOptions(0.4))


def test_regions_follow_the_painted_mask(tmp_path):
    stack = np.stack([fakes.blobs(3, seed=region, offset=-2 - region) for region in range(3)], axis=1)
    nnunet_unc.combine(fakes.make_members(tmp_path, {"a": stack}, fakes.REGIONS), tmp_path / "out")
    check_literally(
        *rows(tmp_path / "out", "core"), (stack[:, 1:] > 0.5).any(axis=1), (stack.mean(axis=0)[1:] > 0.5).any(axis=0)
    )


@pytest.mark.parametrize("labels", [fakes.LESION, fakes.REGIONS])
def test_apply_equals_predicting_with_those_options(labels, tmp_path, cli):
    model, images = (
        fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(labels), snapshots=2),
        fakes.make_images(tmp_path / "in"),
    )
    options = ["--threshold", 0.35, "--connectivity", 6, "--min-lesion-voxels", 4]
    cli("predict", "-m", model, "-i", images, "-o", tmp_path / "default", "--disable_tta")
    cli("predict", "-m", model, "-i", images, "-o", tmp_path / "direct", "--disable_tta", *options)
    before = fakes.contents(tmp_path / "default")
    cli("apply", "-i", tmp_path / "default", "-o", tmp_path / "halfway", *options[:2])
    cli("apply", "-i", tmp_path / "halfway", "-o", tmp_path / "applied", *options[2:])
    applied, direct = (fakes.contents(tmp_path / name, fakes.HISTORY) for name in ("applied", "direct"))
    assert applied == direct != fakes.contents(tmp_path / "default", fakes.HISTORY)
    assert "is an input" in cli(
        "apply", "-i", tmp_path / "default", "-o", tmp_path / "default", "--overwrite", status=2
    )
    assert fakes.contents(tmp_path / "default") == before


@pytest.fixture
def result(tmp_path):
    nnunet_unc.combine(
        fakes.make_members(tmp_path, {"007": fakes.blobs(), "=b": fakes.blobs(seed=1)}), tmp_path / "out"
    )
    return tmp_path / "out"


@pytest.mark.parametrize(
    "text",
    [
        "case,label,kind,number,decision\n007,lesion,lesion,2,reject\n007,lesion,lesion,1,accept\n007,lesion,candidate,1,accept\n"
        "007,lesion,candidate,2,reject\n'=b,lesion,lesion,1,\n",
        "\ufeffMy review;;\r\n\r\nDecision ;Case;LABEL;Kind;Number;Comment\r\n"
        "Reject;7;Lesion;Lesion;2,0;x\r\n;;;;\r\n ACCEPT;7;lesion;candidate;1\r\n",
        'sep=\t\ncase\tlabel\tkind\tnumber\tdecision\n"007"\tlesion\tlesion\t2\trejected\n007\tlesion\tcandidate\t1\taccepted\n',
    ],
)
def test_decisions_become_masks(text, result, tmp_path):
    (tmp_path / "d.csv").write_bytes(text.encode())
    nnunet_unc.apply(result, tmp_path / "new", decisions=tmp_path / "d.csv")
    lesions, candidates = (fakes.load(result / kind / "lesion" / "007.nii.gz") for kind in ("lesions", "candidates"))
    np.testing.assert_array_equal(
        fakes.load(tmp_path / "new" / "007.nii.gz"), ((lesions > 0) & (lesions != 2)) | (candidates == 1)
    )
    assert (tmp_path / "new" / "=b.nii.gz").read_bytes() == (result / "=b.nii.gz").read_bytes()
    with pytest.raises(UserError, match="would undo them"):
        nnunet_unc.apply(tmp_path / "new", tmp_path / "newer", threshold=0.4)


@pytest.mark.parametrize(
    ("lines", "message", "status"),
    [
        ("008,lesion,lesion,1,reject,", "line 2: there is no case '008'", 2),
        ("007,lesion,lesion,1,maybe,", "neither accept nor reject", 2),
        ("007,lesion,lesion,1,reject,\n007,lesion,lesion,1,accept,", "line 3 contradicts", 2),
        ("007,lesion,lesion,999,reject,", "no such lesion", 1),
        ("007,lesion,lesion,1,reject,v0123456789", "the folder that was reviewed", 1),
    ],
)
def test_bad_decisions(lines, message, status, result, tmp_path, cli):
    (tmp_path / "d.csv").write_text(f"case,label,kind,number,decision,check\n{lines}\n")
    assert message in cli(
        "apply", "-i", result, "-o", tmp_path / "new", "--decisions", tmp_path / "d.csv", status=status
    )
    assert not (tmp_path / "new" / "007.nii.gz").exists()


def test_a_rejected_region_falls_back_to_the_one_around_it(tmp_path):
    nested = np.array([[1, 1, 1, 1, 1, 0, 1], [0, 1, 1, 1, 0, 0, 1], [0, 0, 1, 0, 0, 0, 1]], float)[:, None, None]
    stock = fakes.make_stock_folder(tmp_path / "stock", {"a": nested}, fakes.REGIONS)
    (tmp_path / "d.csv").write_text(
        "case,label,kind,number,decision\na,enhancing,lesion,1,reject\na,core,lesion,2,reject\n"
    )
    nnunet_unc.apply(stock, tmp_path / "new", decisions=tmp_path / "d.csv")
    assert fakes.load(tmp_path / "new" / "a.nii.gz").ravel().tolist() == [1, 2, 2, 2, 1, 0, 1]
