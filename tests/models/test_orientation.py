"""A scan gives the same result in the world, however its file orders the axes."""

import itertools
import pickle

import fakes
import nibabel
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import nnunet_unc
from nnunet_unc.models import orientation as orientations

QUICK = {"device": "cpu", "precision": "fp32", "mirror": False, "step_size": 1}
AXIS_ORDERS = [
    list(zip(axes, flips, strict=True))
    for axes in itertools.permutations(range(3))
    for flips in itertools.product([1, -1], repeat=3)
]
SAGITTAL = [(2, -1), (0, 1), (1, -1)]
AXIAL = np.diag([-0.9, -1.1, 3, 1])
IMAGE = np.pad(100 + 20 * fakes.noise((4, 11, 9)), [(0, 1), (2, 0), (1, 3)])


@pytest.fixture(autouse=True)
def roots(tmp_path, monkeypatch):
    monkeypatch.setenv("nnUNet_raw", str(tmp_path / "raw"))
    monkeypatch.setenv("nnUNet_preprocessed", str(tmp_path / "preprocessed"))


def training_images(root, affines, name="raw/Dataset001_Test/imagesTr/t{}_0000.nii.gz"):
    return [fakes.save(root / name.format(n), np.ones((2, 2, 2), np.uint8), a) for n, a in enumerate(affines)]


def make_model(folder, dataset=None, **options):
    return fakes.make_model(folder, fakes.plans_json(**{"spacing": (3, 1, 1), **options}), dataset, folds=[0])


def tilted(degrees, axis="x"):
    return nibabel.affines.from_matvec(Rotation.from_euler(axis, degrees, degrees=True).as_matrix()) @ AXIAL


def stored_as(path, order, image=IMAGE, affine=AXIAL):
    fakes.reorient(fakes.save(path, image, affine), order)
    return path


def in_order(array, order):
    """A (z, y, x) array as `stored_as` would store it."""
    return nibabel.apply_orientation(array.T, np.array(order)).T


def handling(ensemble, path):
    return ensemble.input_orientation(ensemble.dataset.reader.format.grid(path))


@pytest.mark.parametrize(
    ("options", "orders"),
    [
        ({"transpose": (2, 0, 1), "spacing": (1, 3, 1)}, AXIS_ORDERS),
        ({"reader": "NibabelIO"}, AXIS_ORDERS[::11]),
        ({"patch": (16, 16), "spacing": (1, 1)}, AXIS_ORDERS[::13]),
    ],
)
def test_every_axis_order_gives_the_result_of_the_training_order(options, orders, tmp_path):
    model, affine = make_model(tmp_path / "model", **options), tilted(12, "y")
    unaware = nnunet_unc.Ensemble(model, **QUICK)
    expected = unaware.predict_files(fakes.save(tmp_path / "a.nii.gz", IMAGE, affine)).probability()
    training_images(tmp_path, [tilted(-8), tilted(15, "z")])
    ensemble = nnunet_unc.Ensemble(model, **QUICK)
    assert (ensemble.fingerprint, ensemble.settings) == (unaware.fingerprint, unaware.settings)
    for order in orders:
        path = stored_as(tmp_path / "b.nii.gz", order, affine=affine)
        np.testing.assert_allclose(ensemble.predict_files(path).probability(), in_order(expected, order), atol=1e-5)
        assert handling(ensemble, path) == (None if order == AXIS_ORDERS[0] else "LPS")
    assert np.abs(unaware.predict_files(path).probability() - in_order(expected, order)).max() > 0.05


def test_a_cascade_with_two_channels_beside_a_reorienting_model(tmp_path):
    training_images(tmp_path, [AXIAL])
    dataset = fakes.dataset_json(channels=2)
    models = [
        make_model(tmp_path / "cascade", dataset, channels=2, previous_stage="3d_lowres"),
        make_model(tmp_path / "other", dataset, channels=2, reader="NibabelIOWithReorient"),
    ]
    ensemble, variances = nnunet_unc.Ensemble(models, **QUICK), []
    for order in (AXIS_ORDERS[0], SAGITTAL):
        files = [stored_as(tmp_path / "a.nii.gz", order), stored_as(tmp_path / "b.nii.gz", AXIS_ORDERS[7], IMAGE**2)]
        previous = stored_as(tmp_path / "mask.nii.gz", AXIS_ORDERS[20], (IMAGE > 100).astype(np.uint8))
        variances.append(ensemble.predict_files(files, previous_stage=previous).variance())
    np.testing.assert_allclose(variances[1], in_order(variances[0], SAGITTAL), atol=1e-5)
    assert handling(ensemble, files[0]) == "LPS, as stored"


@pytest.mark.parametrize(
    "name",
    ["preprocessed/Dataset001_Test/gt_segmentations/t{}.nii.gz", "model/fold_0/validation/t{}.nii.gz"],
)
def test_the_orientation_is_found_without_the_raw_images_if_all_share_it(name, tmp_path):
    model, path = make_model(tmp_path / "model"), stored_as(tmp_path / "a.nii.gz", SAGITTAL)
    damaged, _, last = training_images(tmp_path, [AXIAL] * 3, name)
    damaged.write_bytes(b"no image")
    assert handling(nnunet_unc.Ensemble(model, **QUICK), path) == "LPS"
    assert handling(nnunet_unc.Ensemble(model, **QUICK, reorient=False), path) is None
    fakes.reorient(last, SAGITTAL)
    assert handling(nnunet_unc.Ensemble(model, **QUICK), path) is None


def test_an_axis_that_runs_both_ways_in_training_may_do_so_in_a_scan(tmp_path):
    mirrored = [(0, -1), (1, 1), (2, 1)]
    first, *_ = training_images(tmp_path, [AXIAL] * 3)
    fakes.reorient(first, mirrored)
    ensemble = nnunet_unc.Ensemble(make_model(tmp_path / "model"), **QUICK)
    found = [handling(ensemble, stored_as(tmp_path / "a.nii.gz", order)) for order in AXIS_ORDERS]
    assert found == [None if order in (AXIS_ORDERS[0], mirrored) else "LPS" for order in AXIS_ORDERS]


def test_a_real_scan_stored_sagittally(real_data, tmp_path, monkeypatch):
    """The training images of this model are partly LAS and partly RAS."""
    monkeypatch.setenv("nnUNet_raw", str(real_data / "raw"))
    model = real_data / "results/Dataset501_MSFlair/nnUNetTrainer__smallPlans__3d_fullres"
    ensemble = nnunet_unc.Ensemble(model / "fold_0", checkpoint="checkpoint_final.pth", **QUICK)
    scan = nibabel.load(real_data / "raw/Dataset501_MSFlair/imagesTs/ms04_0000.nii.gz").slicer[80:176, 80:176, 10:14]
    image = np.asarray(scan.dataobj).T
    expected = ensemble.predict_files(fakes.save(tmp_path / "a.nii.gz", image, scan.affine)).segmentation()
    sagittal = ensemble.predict_files(stored_as(tmp_path / "b.nii.gz", SAGITTAL, image, scan.affine)).segmentation()
    assert expected.sum() > 100 and np.array_equal(sagittal, in_order(expected, SAGITTAL))


def test_a_large_dataset_is_sampled_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(orientations, "_MAX_HEADERS", 3)
    paths = training_images(tmp_path, [AXIAL] * 9)
    fakes.reorient(paths[1], SAGITTAL)
    assert orientations.find_training_orientation(fakes.plans_json(), ".nii.gz").code == "LPS"
    fakes.reorient(paths[6], SAGITTAL)
    assert orientations.find_training_orientation(fakes.plans_json(), ".nii.gz") is None


def test_a_worker_without_the_training_images_reorients_alike(tmp_path):
    (image,) = training_images(tmp_path, [AXIAL])
    ensemble = nnunet_unc.Ensemble(make_model(tmp_path / "model"), **QUICK)
    image.unlink()
    path = stored_as(tmp_path / "a.nii.gz", SAGITTAL)
    assert handling(pickle.loads(pickle.dumps(ensemble)), path) == handling(ensemble.on("cpu"), path) == "LPS"


@pytest.mark.parametrize(("training", "scan"), [([40, 43, 49], 52), ([44], 47), ([0], 50), ([35], -35)])
def test_a_tilt_beyond_45_degrees_swaps_no_axes(training, scan, tmp_path):
    training_images(tmp_path, map(tilted, training))
    ensemble = nnunet_unc.Ensemble(make_model(tmp_path / "model"), **QUICK)
    path = fakes.save(tmp_path / "a.nii.gz", IMAGE, tilted(scan))
    assert handling(ensemble, path) is None
    if abs(scan - training[0]) < 45:
        sagittal = ensemble.predict_files(stored_as(tmp_path / "b.nii.gz", SAGITTAL, affine=tilted(scan)))
        expected = in_order(ensemble.predict_files(path).probability(), SAGITTAL)
        np.testing.assert_allclose(sagittal.probability(), expected, atol=1e-5)


def test_what_has_no_orientation_or_only_one_slice_is_used_as_stored(tmp_path):
    training_images(tmp_path, [np.eye(4)])
    ensemble = nnunet_unc.Ensemble(make_model(tmp_path / "model", patch=(16, 16), spacing=(1, 1)), **QUICK)
    nibabel.save(nibabel.Nifti1Image(IMAGE.T, None), no_header := tmp_path / "a.nii.gz")
    one_sagittal_slice = fakes.save(tmp_path / "b.nii.gz", IMAGE[:1], np.eye(4)[:, [1, 2, 0, 3]])
    assert handling(ensemble, no_header) is None and handling(ensemble, one_sagittal_slice) is None
    assert handling(ensemble, fakes.save(tmp_path / "c.nii.gz", IMAGE[:1], AXIAL)) == "RAS"
    from_array = ensemble.predict_array(IMAGE[None], (1, 1, 1)).probability()
    np.testing.assert_array_equal(from_array, ensemble.predict_files(no_header).probability())


def test_the_command_warns_then_notices_the_training_images_and_writes_on_the_inputs_grid(tmp_path, cli):
    fakes.save(tmp_path / "in/axial_0000.nii.gz", IMAGE, AXIAL)
    sagittal, out = stored_as(tmp_path / "in/sagittal_0000.nii.gz", SAGITTAL), tmp_path / "out"
    command = ["predict", "-m", make_model(tmp_path / "model"), "-i", tmp_path / "in", "-o", out, "--disable_tta"]
    command += ["--precision", "fp32", "--save_probabilities"]
    printed = cli(*command)
    assert "sagittal_0000.nii.gz has its thick slices along another axis" in printed and printed.count("thick") == 1

    training_images(tmp_path, [AXIAL])
    assert "0 case(s) to predict" in cli(*command, "--keep-orientation")
    assert "--overwrite" in cli(*command, status=2)
    assert "thick" not in cli(*command, "--overwrite")
    expected = in_order(fakes.load(out / "probability/lesion/axial.nii.gz"), SAGITTAL)
    np.testing.assert_allclose(fakes.load(out / "probability/lesion/sagittal.nii.gz"), expected, atol=1e-5)
    np.testing.assert_allclose(np.load(out / "sagittal.npz")["probabilities"][1], expected, atol=5e-4)
    np.testing.assert_allclose(nibabel.load(out / "sagittal.nii.gz").affine, nibabel.load(sagittal).affine, atol=1e-5)
    assert pickle.loads((out / "sagittal.pkl").read_bytes())["spacing"] == pytest.approx([0.9, 3, 1.1])
