"""Every kind of model gives the moments of stock nnU-Net's single-checkpoint probabilities."""

import itertools
import json
import pickle

import fakes
import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
import torch
from oracles import as_stock_reads, stock_probabilities
from PIL import Image
from scipy.special import entr, expit

import nnunet_unc
from nnunet_unc.inference import device as memory
from nnunet_unc.uncertainty import workspace

ORIENTATIONS = [
    list(zip(axes, flips, strict=True))
    for axes in itertools.permutations(range(3))
    for flips in itertools.product([1, -1], repeat=3)
]


def predict(models, images, output, previous=None, save_probabilities=False, **options):
    ensemble = nnunet_unc.Ensemble(models, device="cpu", precision="fp32", **options)
    nnunet_unc.predict(ensemble, images, output, previous_stage=previous, save_probabilities=save_probabilities)
    return output


def check_against_stock(model, files, tmp_path, previous=None, folds=(0, 1), ending=".nii.gz", read=None):
    output = predict(model, files[0].parent, tmp_path / "out", previous and previous.parent, save_probabilities=True)
    members = np.array([stock_probabilities(model, files, [fold], previous=previous)[0] for fold in folds], float)
    dataset = json.loads((model / "dataset.json").read_text())
    regions = "regions_class_order" in dataset
    names = [name for name in dataset["labels"] if name not in ("background", "ignore")]
    names = names if regions else sorted(names, key=dataset["labels"].get)

    def ours(*parts):
        path = output.joinpath(*parts, f"a{ending}")
        return read(path) if read else as_stock_reads(model, path)

    def entropy(p):
        return entr(p) + entr(1 - p) if regions else entr(p).sum(axis=-4, keepdims=True)

    mean = members.mean(axis=0)
    assert members.var(axis=0).max() > 1e-3
    np.testing.assert_allclose(np.load(output / "a.npz")["probabilities"], mean, atol=1e-4)  # the maps are rounded
    for number, name in enumerate(names):
        head, own = number + (not regions), [name] if regions else []
        np.testing.assert_allclose(ours("probability", name), mean[head], atol=6e-4)
        np.testing.assert_allclose(ours("variance", name), members[:, head].var(axis=0), atol=6e-4)
        np.testing.assert_allclose(ours("entropy", *own), entropy(mean)[number * regions], atol=8e-4)
        information = (entropy(mean) - entropy(members).mean(axis=0))[number * regions]
        np.testing.assert_allclose(ours("mutual_information", *own), information, atol=8e-4)
    mask = mean.argmax(axis=0)
    if regions:
        mask = np.select(list(mean[::-1] > 0.5), dataset["regions_class_order"][::-1])
    assert (as_stock_reads(model, output / f"a{dataset['file_ending']}") == mask).mean() > 0.9995
    return output


def bordered(folder, channels=1, spacing=(1, 1, 1)):
    """An oblique scan with an uneven border of zeros."""
    images = [np.pad(100 + 20 * fakes.noise(seed=c), [(1, 3), (0, 2), (4, 1)]) for c in range(channels)]
    return [fakes.save(folder / f"a_{c:04d}.nii.gz", image, fakes.oblique(spacing)) for c, image in enumerate(images)]


LINEAR_Z = {"resampling_fn_probabilities_kwargs": {"is_seg": False, "order": 1, "order_z": 1, "force_separate_z": None}}
KINDS = {
    "plain": ({}, fakes.LESION, (1, 1, 1)),
    "residual, two channels, masked norm": (
        {"residual": True, "channels": 2, "use_mask_for_norm": [True, True]}, fakes.CLASSES, (1, 1, 1)),
    "regions": ({}, fakes.REGIONS, (1.2, 0.9, 1.4)),
    "ignore label": ({}, {**fakes.CLASSES, "ignore": 3}, (1, 1, 1)),
    "low resolution, smaller than a patch": ({"spacing": (2.3, 2.1, 1.9)}, fakes.LESION, (1, 1, 1)),
    "thick slices": ({"spacing": (4, 1, 1)}, fakes.LESION, (0.8, 0.9, 5)),
    "thick slices, linear across them": ({"spacing": (4, 1, 1), **LINEAR_Z}, fakes.LESION, (0.8, 0.9, 5)),
    "thick slices along the last axis": ({"spacing": (1, 1, 6)}, fakes.LESION, (4, 0.9, 0.8)),
    "transposed": ({"transpose": (2, 0, 1), "spacing": (4, 1, 1)}, fakes.CLASSES, (5, 0.9, 1.1)),
    "cubic resampling": (fakes.CUBIC, fakes.LESION, (1.2, 0.9, 1.4)),
    "2d": ({"patch": (16, 16), "spacing": (1, 1)}, fakes.CLASSES, (0.8, 1.3, 5)),
    "2d, transposed": ({"patch": (16, 16), "spacing": (1, 1), "transpose": (1, 2, 0)}, fakes.LESION, (0.8, 3, 1.2)),
    "nibabel": ({"reader": "NibabelIO"}, fakes.LESION, (1.2, 0.9, 1.4)),
}  # fmt: skip


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_model(kind, tmp_path, monkeypatch):
    options, labels, spacing = KINDS[kind]
    monkeypatch.setitem(memory._SLAB_VALUES, "cpu", 3000)  # several slabs, as in a real scan
    channels = options.get("channels", 1)
    model = fakes.make_model(tmp_path / "model", fakes.plans_json(**options), fakes.dataset_json(labels, channels))
    files = bordered(tmp_path / "in", channels, spacing)
    output = check_against_stock(model, files, tmp_path)
    for path in output.rglob("*.nii.gz"):
        np.testing.assert_allclose(nibabel.load(path).affine, nibabel.load(files[0]).affine, atol=1e-5)
        border = expit(fakes.load(path)[0]).round(20) if "mean_logit" in path.parts else fakes.load(path)[0]
        assert not border.any(), "outside the crop all is background"


def test_moments_on_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "free_memory", lambda: 0)
    monkeypatch.setitem(memory._SLAB_VALUES, "cpu", 1)
    model = fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(fakes.CLASSES))
    check_against_stock(model, bordered(tmp_path / "in", spacing=(0.7, 1.2, 0.6)), tmp_path)


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_reorienting_readers(reader, tmp_path):
    model = fakes.make_model(tmp_path / "model", fakes.plans_json(reader, (2, 0, 1)))
    files = bordered(tmp_path / "in", spacing=(1.2, 0.9, 1.4))
    fakes.reorient(files[0], [(2, -1), (0, 1), (1, -1)])
    output = check_against_stock(model, files, tmp_path)
    np.testing.assert_allclose(nibabel.load(output / "a.nii.gz").affine, nibabel.load(files[0]).affine, atol=1e-5)


@pytest.mark.parametrize("reader", ["NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_all_48_orientations_of_a_cube(reader, tmp_path):
    """Shapes cannot reveal a mix-up in a cube. Each way of storing it must give the same result in the world."""
    model = fakes.make_model(tmp_path / "model", fakes.plans_json(reader, (2, 0, 1), patch=(8, 8, 8)))
    cube = np.pad(100 + 20 * fakes.noise((8, 8, 8)), [(0, 2), (1, 1), (2, 0)])
    for number, orientation in enumerate(ORIENTATIONS):
        fakes.reorient(fakes.save(tmp_path / "in" / f"{number}_0000.nii.gz", cube, fakes.oblique()), orientation)
    output = predict(model, tmp_path / "in", tmp_path / "out", mirror=False)
    expected = stock_probabilities(model, [tmp_path / "in" / "0_0000.nii.gz"], [0], use_mirroring=False)[0]
    expected += stock_probabilities(model, [tmp_path / "in" / "0_0000.nii.gz"], [1], use_mirroring=False)[0]
    lesions = fakes.table(output / "lesions.csv").round(3).groupby("case")[["x", "y", "z", "lsu", "voxels"]]
    first = lesions.get_group("0").sort_values(["x", "y"])
    for number in range(48):
        path = output / "probability" / "lesion" / f"{number}.nii.gz"
        np.testing.assert_allclose(
            nibabel.as_closest_canonical(nibabel.load(path)).get_fdata().T, expected[1] / 2, atol=6e-4
        )
        np.testing.assert_allclose(lesions.get_group(str(number)).sort_values(["x", "y"]), first, atol=2e-3)


def test_a_channel_in_another_axis_order(tmp_path):
    model = fakes.make_model(tmp_path / "model", fakes.plans_json(channels=2), fakes.dataset_json(channels=2))
    files = bordered(tmp_path / "in", 2)
    clean = fakes.contents(predict(model, tmp_path / "in", tmp_path / "clean"), ["inputs", "images"])
    fakes.reorient(files[1], ORIENTATIONS[29])
    assert fakes.contents(predict(model, tmp_path / "in", tmp_path / "out"), ["inputs", "images"]) == clean


@pytest.mark.parametrize("ending", [".nrrd", ".mha"])
def test_other_itk_files(ending, tmp_path):
    model = fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(ending=ending))
    (tmp_path / "in").mkdir()
    sitk.WriteImage(
        sitk.ReadImage(bordered(tmp_path, spacing=(1.1, 0.9, 1.3))[0]), path := tmp_path / "in" / f"a_0000{ending}"
    )
    written = sitk.ReadImage(check_against_stock(model, [path], tmp_path, ending=ending) / "entropy" / f"a{ending}")
    np.testing.assert_allclose(written.GetDirection(), sitk.ReadImage(path).GetDirection(), atol=1e-12)


def test_tiff_stacks(tmp_path):
    model = fakes.make_model(tmp_path / "model", fakes.plans_json("Tiff3DIO"), fakes.dataset_json(ending=".tif"))
    (tmp_path / "in").mkdir()
    tifffile.imwrite(path := tmp_path / "in" / "a_0000.tif", (100 + 20 * fakes.noise()).astype(np.uint16))
    (tmp_path / "in" / "a.json").write_text('{"spacing": [1.5, 0.8, 0.8]}')
    output = check_against_stock(model, [path], tmp_path, ending=".tif")
    assert json.loads((output / "a.json").read_text()) == {"spacing": [1.5, 0.8, 0.8]}
    assert fakes.table(output / "lesions.csv")[["volume_ml", "x"]].isna().all(axis=None)


@pytest.mark.parametrize("channels", [1, 3])
def test_png(channels, tmp_path):
    plans = fakes.plans_json("NaturalImage2DIO", patch=(16, 16), spacing=(1, 1), channels=channels)
    model = fakes.make_model(tmp_path / "model", plans, fakes.dataset_json(channels=channels, ending=".png"))
    (tmp_path / "in").mkdir()
    picture = (100 + 20 * fakes.noise((30, 41, channels))).astype(np.uint8).squeeze()
    Image.fromarray(picture).save(path := tmp_path / "in" / "a_0000.png")
    output = check_against_stock(model, [path], tmp_path, ending=".tif", read=lambda path: tifffile.imread(path)[None])
    assert nnunet_unc.write_review(output, path.parent, tmp_path / "review").is_file()
    (tmp_path / "truth").mkdir()
    Image.fromarray(255 * np.asarray(Image.open(output / "a.png"))).convert("RGB").save(tmp_path / "truth" / "a.png")
    nnunet_unc.write_report(output, tmp_path / "truth", tmp_path / "report")
    assert fakes.table(tmp_path / "report" / "cases.csv")["dice"].tolist() == [1]


def test_cascade(tmp_path, cli):
    plans = fakes.plans_json(previous_stage="3d_lowres")
    model = fakes.make_model(tmp_path / "model", plans, fakes.dataset_json(fakes.CLASSES))
    files = bordered(tmp_path / "in", spacing=(1.2, 0.9, 1.4))
    earlier = np.digitize(fakes.noise(fakes.load(files[0]).shape, 5, 2), [0, 1]).astype(np.uint8)
    previous = fakes.save(tmp_path / "low" / "a.nii.gz", earlier, fakes.oblique((1.2, 0.9, 1.4)))
    check_against_stock(model, files, tmp_path, previous)
    assert "-prev_stage_predictions" in cli(
        "predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "x", status=2
    )


def test_old_plans_format(tmp_path):
    plans = fakes.plans_json()
    del plans["configurations"]["net"]["architecture"]
    plans["configurations"]["net"] |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 8,
        "n_conv_per_stage_encoder": [1, 1],
        "n_conv_per_stage_decoder": [1],
        "num_pool_per_axis": [1, 1, 1],
        "pool_op_kernel_sizes": [[1, 1, 1], [2, 2, 2]],
        "conv_kernel_sizes": [[3, 3, 3], [3, 3, 3]],
    }
    dataset = fakes.dataset_json()
    dataset["modality"] = dataset.pop("channel_names")
    check_against_stock(fakes.make_model(tmp_path / "model", plans, dataset), bordered(tmp_path / "in"), tmp_path)


def test_someone_elses_trainer(tmp_path, monkeypatch, cli):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "their_trainer.py").write_text("""
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

class TheirTrainer(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(name, arguments, imports, inputs, outputs, enable_deep_supervision=True):
        arguments = {**arguments, "nonlin": "torch.nn.GELU", "nonlin_kwargs": {}}
        return get_network_from_plans(name, arguments, imports, inputs, outputs, True, enable_deep_supervision)
""")
    model, files = fakes.make_model(tmp_path / "model", trainer="TheirTrainer"), bordered(tmp_path / "in")
    assert "nnUNet_extTrainer" in cli("predict", "-m", model, "-i", tmp_path / "in", "-o", tmp_path / "x", status=2)
    monkeypatch.setenv("nnUNet_extTrainer", str(tmp_path / "theirs"))
    check_against_stock(model, files, tmp_path)


def shrink(plans, name):
    """Real plans with a small patch and few features."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    resolved = PlansManager(json.loads(json.dumps(plans))).get_configuration(name).configuration
    multiples = np.prod(resolved["architecture"]["arch_kwargs"]["strides"][:3], axis=0)
    for configuration in plans["configurations"].values():
        lists = configuration.get("architecture", {}).get("arch_kwargs", configuration)
        for key, value in lists.items():
            if key.startswith(("n_conv_", "n_blocks_")) or key in (
                "strides",
                "kernel_sizes",
                "pool_op_kernel_sizes",
                "conv_kernel_sizes",
            ):
                lists[key] = value[: 2 if key.endswith("decoder") else 3]
        if "architecture" in configuration:
            lists.update(n_stages=3, features_per_stage=[4, 8, 8])
        elif "UNet_base_num_features" in configuration:
            configuration["UNet_base_num_features"] = 4
    plans["configurations"][name]["patch_size"] = (4 * multiples).tolist()
    return resolved["spacing"]


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("brats2021_regions", "3d_fullres"),
        ("brats2023_regions_oldformat", "2d"),
        ("brats_goat_resencM", "3d_fullres"),
        ("flare23_cascade_oldformat", "3d_lowres"),
        ("flare23_cascade_oldformat", "3d_cascade_fullres"),
        ("hippocampus", "3d_fullres"),
        ("kits23_regions_cascade_reorient", "3d_cascade_fullres"),
        ("liver_cascade", "3d_lowres"),
        ("ms_transposed", "3d_fullres"),
        ("prostate_anisotropic_resencL", "3d_fullres"),
        ("stenosis_2d_png_oldformat", "2d"),
    ],
)
def test_real_plans(source, name, real_data, tmp_path):
    plans, dataset = (
        json.loads((real_data / "plans" / source / f"{f}.json").read_text()) for f in ("plans", "dataset")
    )
    spacing = np.array([4, *shrink(plans, name)][-3:])[plans["transpose_backward"]] * [1.2, 0.9, 1.1]
    model = fakes.make_model(tmp_path / "model", plans, dataset, name)
    if dataset["file_ending"] == ".png":
        (tmp_path / "in").mkdir()
        Image.fromarray((100 + 20 * fakes.noise((30, 41))).astype(np.uint8)).save(
            path := tmp_path / "in" / "a_0000.png"
        )
        check_against_stock(model, [path], tmp_path, ending=".tif", read=lambda path: tifffile.imread(path)[None])
        return
    files, previous = bordered(tmp_path / "in", len(dataset["channel_names"]), spacing[::-1]), None
    if "cascade" in name:
        earlier = np.digitize(fakes.noise(fakes.load(files[0]).shape, 5, 2), [0, 1]).astype(np.uint8)
        previous = fakes.save(tmp_path / "low" / "a.nii.gz", earlier, fakes.oblique(spacing[::-1]))
    check_against_stock(model, files, tmp_path, previous)


@pytest.mark.slow
def test_unmodified_stock_on_a_real_scan(real_data, tmp_path):
    """The promise as users would check it, against stock's own float16 blending; and the default precision."""
    model = next((real_data / "results").glob("Dataset501*/*smallPlans*"))
    crop = sitk.ReadImage(real_data / "raw/Dataset501_MSFlair/imagesTs/ms04_0000.nii.gz")[56:200, 56:200, 9:14]
    sitk.WriteImage(crop, path := tmp_path / "a_0000.nii.gz")
    members = np.array([stock_probabilities(model, [path], [fold], exact=False)[0][1] for fold in (0, 1)])
    options = {"folds": [0, 1], "checkpoint": "checkpoint_final.pth", "device": "cpu"}
    exact = nnunet_unc.Ensemble(model, precision="fp32", **options).predict_files(path)
    assert (np.abs(exact.probability() - members.mean(axis=0)) < 0.005).mean() >= 0.999
    assert (np.abs(exact.variance() - members.var(axis=0)) < 0.005).mean() >= 0.999
    mask, default = exact.segmentation(), nnunet_unc.Ensemble(model, **options).predict_files(path).segmentation()
    assert mask.sum() > 300
    assert 2 * (mask & default).sum() / (mask.sum() + default.sum()) >= 0.998


@pytest.mark.parametrize("labels", [fakes.CLASSES, fakes.REGIONS])
def test_average_logits_is_stocks_multi_fold_result(labels, tmp_path, cli):
    model = fakes.make_model(tmp_path / "model", dataset=fakes.dataset_json(labels), folds=(0, 1, 2))
    files = bordered(tmp_path / "in", spacing=(1.2, 0.9, 1.4))
    common = ["predict", "-m", model, "-i", tmp_path / "in", "--precision", "fp32", "-step_size", 0.8, "--disable_tta"]
    cli(*common, "-o", tmp_path / "out", "--average", "logits", "--save_probabilities")
    cli(*common, "-o", tmp_path / "plain")
    expected, mask = stock_probabilities(model, files, [0, 1, 2], tile_step_size=0.8, use_mirroring=False)
    np.testing.assert_allclose(np.load(tmp_path / "out" / "a.npz")["probabilities"], expected, atol=1e-4)
    assert (fakes.load(tmp_path / "out" / "a.nii.gz") == mask).mean() > 0.9995
    assert "sitk_stuff" in pickle.loads((tmp_path / "out" / "a.pkl").read_bytes())
    for path in [*(tmp_path / "plain").glob("variance/*/*"), *(tmp_path / "plain").glob("entropy/**/*.gz")]:
        assert path.read_bytes() == (tmp_path / "out" / path.relative_to(tmp_path / "plain")).read_bytes()


def test_fold_all(tmp_path):
    model, files = fakes.make_model(tmp_path / "model", folds=["all"]), bordered(tmp_path / "in")
    ours = nnunet_unc.Ensemble(model, precision="fp32", device="cpu").predict_files(files).probability()
    np.testing.assert_allclose(ours, stock_probabilities(model, files, ["all"])[0][1], atol=1e-4)


@pytest.mark.parametrize("ram", [0, 2**31])
def test_models_with_different_plans(ram, tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "free_memory", lambda: ram)
    other = fakes.plans_json("NibabelIOWithReorient", (1, 2, 0), patch=(16, 16), spacing=(1.3, 1.3))
    models = [fakes.make_model(tmp_path / "one", folds=[0]), fakes.make_model(tmp_path / "two", other, folds=[0])]
    files = bordered(tmp_path / "in")
    fakes.reorient(files[0], [(0, -1), (1, 1), (2, 1)])
    first, second = (stock_probabilities(model, files, [0])[0][1] for model in models)
    output = predict(models, tmp_path / "in", tmp_path / "out")
    np.testing.assert_allclose(
        fakes.load(output / "probability/lesion/a.nii.gz"), (first + second[..., ::-1]) / 2, atol=6e-4
    )


def test_arrays_equal_files(tmp_path):
    ensemble = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model", fakes.plans_json(transpose=(2, 0, 1))))
    (path,) = bordered(tmp_path / "in", spacing=(1.25, 0.75, 1.5))
    from_file, from_array = (
        ensemble.predict_files(path),
        ensemble.predict_array(fakes.load(path)[None], (1.5, 0.75, 1.25)),
    )
    np.testing.assert_array_equal(from_array.variance(), from_file.variance())
    with pytest.raises(nnunet_unc.UserError, match="channels, z, y, x"):
        ensemble.predict_array(fakes.load(path), (1, 1, 1))


def test_stock_evaluation_and_ensembling_run_on_our_folder(tmp_path):
    from nnunetv2.ensembling.ensemble import average_probabilities
    from nnunetv2.evaluation.evaluate_predictions import compute_metrics_on_folder2

    ensemble, output = nnunet_unc.Ensemble(fakes.make_model(tmp_path / "model")), tmp_path / "out"
    nnunet_unc.predict(ensemble, fakes.make_images(tmp_path / "in"), output, save_probabilities=True)
    compute_metrics_on_folder2(
        *map(str, [output, output, output / "dataset.json", output / "plans.json"]), num_processes=1
    )
    assert json.loads((output / "summary.json").read_text())["foreground_mean"]["Dice"] == 1
    np.testing.assert_allclose(
        average_probabilities([output / "a.npz"])[1], fakes.load(output / "probability/lesion/a.nii.gz"), atol=5e-4
    )
    assert nnunet_unc.predict(ensemble, tmp_path / "in", output, save_probabilities=True) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_norm_is_accurate_on_a_large_flat_background(dtype):
    """torch's channels-last group norm is off by more than 2 here."""
    from nnunet_unc.inference.optimization import ChannelsLastInstanceNorm

    tile = torch.randn(1, 8, 128, 128, 128, generator=torch.Generator().manual_seed(0)) + 3
    tile[:, :, :96] = 3.3
    tile = tile.to(dtype, memory_format=torch.channels_last_3d)
    with torch.inference_mode():
        normalised = ChannelsLastInstanceNorm(torch.nn.InstanceNorm3d(8, affine=True))(tile)
    assert normalised.is_contiguous(memory_format=torch.channels_last_3d)
    expected = torch.nn.functional.instance_norm(tile.double())
    torch.testing.assert_close(normalised.double(), expected, atol=1e-3, rtol=2**-8 * (dtype == torch.bfloat16))
