"""The files in which tools keep an atlas' names."""

import fakes
import nibabel
import numpy as np
import pytest

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.location.atlas import read_atlas

VOXELS = np.array([[[0, 1, 1, 3, 3, 3]]], np.uint8)
FREESURFER = """#$Id: a colour table $

#No. Label Name:      R   G   B   A

0   Unknown           0   0   0   0
  1 ctx-lh-insula     255 192 32  0
3\t3rd-Ventricle\t204 182 142 0  3
# 4 unused
5   Absent            1   2   3   0  # a remark
"""
ITK_SNAP = """################################################
# IDX   -R-  -G-  -B-  -A--  VIS MSH  LABEL
################################################
    0     0    0    0        0  0  0    "Clear Label"
    1   255    0    0     0.55  1  1    "Insula, left #1"
    3     0  255    0        1  1  0    "Label 3"
"""


@pytest.fixture
def atlas(tmp_path):
    return fakes.save(tmp_path / "a.nii.gz", VOXELS)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.txt", FREESURFER, ("ctx-lh-insula", "3rd-Ventricle")),
        ("a.ctab", FREESURFER.replace("\n", "\r\n"), ("ctx-lh-insula", "3rd-Ventricle")),
        ("a.label", ITK_SNAP, ("Insula, left #1", "Label 3")),
        ("a.txt", "index\tname\n1\tfront\n3\tback\n", ("front", "back")),
        ("a.csv", "id,label,hemisphere,structure\n1,insula,L,cortex\n3,insula,R,cortex\n", ("insula_L", "insula_R")),
        ("a.csv", "Index;Name;Side\n3;insula;Left\n1;insula;rh\n", ("insula_R", "insula_L")),
        ("a.tsv", "index\tname\tlabel\themi\n1\tLH_Vis\tv\tL\n3\tpons\tp\tn/a\n", ("LH_Vis", "pons")),
        ("a.csv", "id,label,hemisphere\n1,insula,L\n2,insula,R\n3,pons,B\n", ("insula_L", "pons")),
    ],
)
def test_names_as_tools_save_them(name, text, expected, atlas):
    atlas.with_name(name).write_bytes(text.encode())
    read = read_atlas(atlas, None)
    assert read.names == expected and not read.merged
    assert read.labels.voxels.ravel().tolist() == [0, 1, 1, 2, 2, 2]


def test_a_bids_table_serves_the_images_whose_names_have_its_parts(tmp_path):
    atlas = fakes.save(tmp_path / "tpl-MNI_res-01_atlas-X_dseg.nii.gz", VOXELS)
    for stem in ("dseg", "tpl-MNI_atlas-X_dseg", "tpl-MNI_res-01_atlas-Y_dseg"):
        (tmp_path / f"{stem}.tsv").write_text(f"index\tname\tcolor\n1\t{stem}\t#ff0000\n3\tback\tn/a\n")
    assert read_atlas(atlas, None).names == ("tpl-MNI_atlas-X_dseg", "back")


def test_values_with_one_name_are_one_structure(atlas):
    atlas.with_name("a.csv").write_text("index,name\n1,lobe\n3,lobe\n")
    read = read_atlas(atlas, None)
    assert read.names == read.merged == ("lobe",) and read.centroids.tolist() == [[3, 0, 0]]


def test_an_atlas_of_freesurfer(tmp_path):
    affine = nibabel.affines.from_matvec(np.array([[-1, 0, 0], [0, 0, 1], [0, -1, 0]]), [10, 20, 30])
    nibabel.save(nibabel.MGHImage(VOXELS.T.astype(np.int32), affine), tmp_path / "aparc+aseg.mgz")
    (tmp_path / "FreeSurferColorLUT.txt").write_text(FREESURFER)
    read = read_atlas(tmp_path / "aparc+aseg.mgz", tmp_path / "FreeSurferColorLUT.txt")
    assert read.names == ("ctx-lh-insula", "3rd-Ventricle")
    np.testing.assert_allclose(read.centroids, [[8.5, 20, 30], [6, 20, 30]], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", FREESURFER + "6 no colour\n", "line 10 is not a line of FreeSurfer's colour table"),
        ("a.txt", FREESURFER + "3 Other 1 2 3 0\n", "line 10: the index 3 has an earlier row"),
        ("a.csv", "index,colour\n1,red\n", "no column `name`"),
        ("a.txt", "front\nback\n", "no header row with index"),
    ],
)
def test_what_is_refused(name, text, message, atlas):
    atlas.with_name(name).write_text(text)
    with pytest.raises(UserError, match=message):
        read_atlas(atlas, None)
