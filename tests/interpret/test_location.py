"""Registration, atlases, location and surroundings."""

from dataclasses import replace

import fakes
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from nnunet_unc.errors import UserError
from nnunet_unc.interpret.cache import Cache
from nnunet_unc.interpret.location.atlas import mni_atlas, mni_template, read_atlas
from nnunet_unc.interpret.location.brain import Brain, open_template
from nnunet_unc.interpret.location.locator import Locator
from nnunet_unc.interpret.location.points import apply_affine, values_at
from nnunet_unc.interpret.location.registration import Fit, read_transform, register
from nnunet_unc.interpret.location.structures import location_table
from nnunet_unc.interpret.options import LocationOptions
from nnunet_unc.interpret.surroundings import surroundings_table
from nnunet_unc.io.images.volume import Volume
from nnunet_unc.lesions.components import Components

FSL = "<atlas><header><type>{}</type></header><label index='{}'>front</label><label index='{}'>back</label></atlas>"
KNOWN = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.12, -0.08, 0.25) * [0.9, 0.85, 0.95], [14, 30, -22])


def fitted(head):
    brain, template = Brain.of(head), open_template(mni_template())
    transform = register(brain, template)
    return transform, Fit.of(brain, head.grid, template, transform).problem(strict=True)


def test_a_known_transform_is_recovered_and_left_stays_left(tmp_path):
    """Thick slices, another contrast, a scalp, and an x axis that is stored from right to left."""
    source, affine = Volume.read(mni_template()), nibabel.affines.from_matvec(np.diag([-2, 2, 5]), [120, -110, -90])
    in_mni = apply_affine(np.linalg.solve(KNOWN, affine), np.indices((32, 120, 110))[::-1])
    t1 = values_at(source, in_mni, linear=True)
    depth = fakes.ndimage.distance_transform_edt(~fakes.ndimage.binary_fill_holes(t1 > 0), (5, 2, 2))
    flair = np.interp(t1, np.percentile(t1[t1 > 0], [0, 8, 35, 90]), [0, 20, 120, 90]) + 130 * (abs(depth - 12) < 4)
    head = Volume.read(fakes.save(tmp_path / "head.nii.gz", np.abs(flair + 3 * fakes.noise(t1.shape)), affine))
    transform, problem = fitted(head)
    points = open_template(mni_template()).points
    assert problem is None
    assert np.linalg.norm(apply_affine(transform, points) - apply_affine(KNOWN, points), axis=0).mean() < 2.5

    places = {"Frontal_L": (-25, 35, 25), "Thalamus_R": (12, -18, 8), "Cerebellum_L": (-25, -62, -35)}
    for name, place in places.items():
        lesion = Components.of_mask(np.linalg.norm(in_mni - np.reshape(place, (3, 1, 1, 1)), axis=0) < 5, 18)
        row = location_table(lesion, head.grid, mni_atlas(), transform).iloc[0]
        distance = np.linalg.norm(mni_atlas().centroids[mni_atlas().names.index(name)] - place)
        assert row["structure"] == name and row[f"location_{name}"] == pytest.approx(distance, abs=3)
        assert (row.drop(["structure", f"location_{name}"]) == 0).sum() == 17
    assert fitted(Volume(head.voxels[::-1], head.grid))[1]
    assert fitted(Volume(0 * head.voxels, head.grid))[1]


def test_a_users_transform_may_lack_the_scale_but_not_the_position():
    template = open_template(mni_template())
    smaller = nibabel.affines.from_matvec(0.85 * np.eye(3), 0.15 * template.points.mean(axis=1))
    shifted = nibabel.affines.from_matvec(np.eye(3), [0, 20, 0])
    head = Volume(template.image.voxels, replace(template.image.grid, affine=smaller @ template.image.grid.affine))
    exact, rigid, wrong = (Fit.of_given(Brain.of(head), head.grid, template, t) for t in (smaller, np.eye(4), shifted))
    assert exact.offset_mm is None and exact.problem(strict=True) is None
    assert rigid.offset_mm < 2 and rigid.problem(strict=True) and rigid.problem(strict=False) is None
    assert wrong.offset_mm == pytest.approx(20, abs=2) and "from where a registration" in wrong.problem(strict=False)


@pytest.mark.parametrize(
    ("path", "in_mni"),
    [("Dataset501_MSFlair/imagesTs/ms04_0000", False), ("Dataset502_MSMNI/imagesTr/lj19_0000", True)],
)
def test_real_heads_pass_for_mni_only_if_they_are(path, in_mni, real_data, tmp_path):
    locator = Locator.open(LocationOptions(in_mni=True))
    found = locator.locate("a", lambda: Volume.read(real_data / "raw" / f"{path}.nii.gz"), "", Cache.open(tmp_path))
    (notice,) = locator.notices({"a": found})
    assert (found.problem is None) == in_mni and ("only loosely" if in_mni else "no location") in notice


@pytest.mark.parametrize("path", ["Dataset501_MSFlair/imagesTs/ms07_0000", "Dataset502_MSMNI/imagesTr/lj26_0001"])
def test_real_heads_register_unless_they_face_backwards(path, real_data):
    head = Volume.read(real_data / "raw" / f"{path}.nii.gz")
    assert fitted(head)[1] is None
    assert fitted(Volume(head.voxels[:, ::-1], head.grid))[1]


def test_the_default_atlas_agrees_with_mcgills_lobes(real_data):
    theirs, ours = read_atlas(real_data / "atlas/lobes_LR.nii.gz", None), mni_atlas()
    indices = np.array(np.nonzero(theirs.labels.voxels))[:, ::50]
    renamed = [name.removeprefix("MNI ").replace(" Lobe", "").replace(" ", "_") for name in theirs.names]
    expected = np.array(["", *renamed])[theirs.labels.voxels[*indices]]
    found = np.array(["", *ours.names])[values_at(ours.labels, apply_affine(theirs.labels.grid.affine, indices))]
    assert (found == expected)[expected != "Brainstem"].mean() > 0.88


def test_an_itk_transform_points_from_the_template_to_the_case(tmp_path):
    transform = sitk.Euler3DTransform((5, 6, 7), 0.1, 0.2, 0.3, (1, -2, 3))
    for name in ("a.tfm", "a.mat"):
        sitk.WriteTransform(transform, tmp_path / name)
        expected = np.multiply(transform.TransformPoint((-10.0, -20.0, 30.0)), [-1, -1, 1])
        np.testing.assert_allclose(
            apply_affine(read_transform(tmp_path / name), np.array([10, 20, 30])), expected, atol=1e-5
        )
    sitk.WriteTransform(sitk.BSplineTransform(3), tmp_path / "warp.tfm")
    with pytest.raises(UserError, match="no 3D affine"):
        read_transform(tmp_path / "warp.tfm")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.tsv", "index\tname\n0\tnothing\n1\tfront\n3\tback\n"),
        ("a.csv", "\ufeffMy atlas;\nName;ID\nback;3,0\nfront;1\n"),
        ("a.xml", FSL.format("Probabilistic", 0, 2)),
        ("a.xml", FSL.format("Label", 1, 3)),
    ],
)
def test_a_users_atlas(name, text, tmp_path):
    path = fakes.save(tmp_path / "a.nii.gz", np.array([[[0, 1, 1, 3, 3, 3]]], np.float32), np.diag([2, 1, 1, 1]))
    (tmp_path / name).write_text(text, encoding="utf-8")
    atlas = read_atlas(path, None)
    lesions = Components.of_numbers(np.array([[[1, 0, 2, 2, 2, 0]]]))
    table = location_table(lesions, atlas.labels.grid, atlas, np.eye(4))
    assert table.to_dict("list") == {"location_front": [0, 0], "location_back": [0, 2], "structure": ["(none)", "back"]}
    (tmp_path / "few.csv").write_text("index,name\n1,front\n")
    with pytest.raises(UserError, match="no name for the value 3"):
        read_atlas(path, tmp_path / "few.csv")


@given(st.integers(0, 10**6), st.sampled_from([(6, 12, 11), (1, 20, 20)]), st.sampled_from([(1, 1, 1), (5, 1, 1.2)]))
def test_surroundings_equal_all_distances(seed, shape, spacing):
    lesions, image = Components.of_mask(fakes.noise(shape, seed) > 0.8, 18), fakes.noise(shape, seed + 1).astype(float)
    table = surroundings_table(lesions, {"T1_": image}, np.array(spacing))
    numbers, values, points = lesions.volume().ravel(), image.ravel(), np.indices(shape).reshape(3, -1).T * spacing
    for number, row in table.iterrows():
        distance = cdist(points, points[numbers == number]).min(axis=1)
        shell, others = values[(distance <= 3.00001) & (numbers == 0)], distance[(numbers > 0) & (numbers != number)]
        expected = [
            others.min() if len(others) else np.nan,
            values[numbers == number].mean() - shell.mean(),
            shell.std(),
        ]
        np.testing.assert_allclose(row, expected, atol=1e-9)
