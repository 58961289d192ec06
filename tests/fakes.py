"""Small models, images and stock output folders, made without the package under test."""

import base64
import copy
import gzip
import json
import re
import zlib

import nibabel
import numpy as np
import pandas as pd
import SimpleITK as sitk
from scipy import ndimage

LESION = {"background": 0, "lesion": 1}
CLASSES = {"background": 0, "liver": 1, "tumour": 2}
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}


def dataset_json(labels=LESION, channels=1, ending=".nii.gz"):
    names = {str(channel): f"MR{channel}" for channel in range(channels)}
    regions = sum(isinstance(value, list) for value in labels.values())
    order = {"regions_class_order": [1, 2, 3]} if regions else {}
    return {"channel_names": names, "labels": labels, "numTraining": 5, "file_ending": ending, **order}


def configuration(patch=(8, 16, 16), spacing=(1, 1, 1), channels=1, residual=False, stages=2, **changes):
    n = len(patch)
    resampling = {"order": 1, "order_z": 0, "force_separate_z": None}
    blocks = "n_blocks_per_stage" if residual else "n_conv_per_stage"
    network = "ResidualEncoderUNet" if residual else "PlainConvUNet"
    return {
        "data_identifier": "nnUNetPlans_3d_fullres",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "patch_size": list(patch),
        "median_image_size_in_voxels": [40] * n,
        "spacing": list(spacing),
        "normalization_schemes": ["ZScoreNormalization"] * channels,
        "use_mask_for_norm": [False] * channels,
        **{f"resampling_fn_{use}": "resample_data_or_seg_to_shape" for use in ("data", "seg", "probabilities")},
        "resampling_fn_data_kwargs": {**resampling, "is_seg": False, "order": 3},
        "resampling_fn_seg_kwargs": {**resampling, "is_seg": True},
        "resampling_fn_probabilities_kwargs": {**resampling, "is_seg": False},
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
            "arch_kwargs": {
                "n_stages": stages,
                "features_per_stage": [4] + [8] * (stages - 1),
                "conv_op": f"torch.nn.modules.conv.Conv{n}d",
                "kernel_sizes": [[3] * n] * stages,
                "strides": [[1] * n] + [[2] * n] * (stages - 1),
                blocks: [1] * stages,
                "n_conv_per_stage_decoder": [1] * (stages - 1),
                "conv_bias": True,
                "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{n}d",
                "norm_op_kwargs": {"eps": 1e-5, "affine": True},
                "dropout_op": None,
                "dropout_op_kwargs": None,
                "nonlin": "torch.nn.LeakyReLU",
                "nonlin_kwargs": {"inplace": True},
            },
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
        "batch_dice": True,
        **changes,
    }


def plans_json(reader="SimpleITKIO", transpose=(0, 1, 2), **options):
    statistics = {"max": 9, "mean": 1, "median": 1, "min": 0, "percentile_00_5": 0, "percentile_99_5": 9, "std": 1}
    return {
        "dataset_name": "Dataset001_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": np.argsort(transpose).tolist(),
        "configurations": {"net": configuration(**options)},
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): statistics for channel in range(4)},
    }


def describe(folder, plans=None, dataset=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "plans.json").write_text(json.dumps(plans or plans_json()))
    (folder / "dataset.json").write_text(json.dumps(dataset or dataset_json()))


def make_model(
    folder, plans=None, dataset=None, name="net", folds=(0, 1), snapshots=0, trainer="nnUNetTrainer", seed=0, drift=0.05
):
    """A model folder with random weights, saved as stock nnU-Net saves them."""
    import torch
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
    from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    plans, dataset = plans or plans_json(), dataset or dataset_json()
    describe(folder, plans, dataset)
    manager = PlansManager(copy.deepcopy(plans))
    chosen = manager.get_configuration(name)
    torch.manual_seed(seed)
    for fold in folds:
        network = get_network_from_plans(
            chosen.network_arch_class_name,
            chosen.network_arch_init_kwargs,
            chosen.network_arch_init_kwargs_req_import,
            determine_num_input_channels(manager, chosen, dataset),
            manager.get_label_manager(dataset).num_segmentation_heads,
        )
        (folder / f"fold_{fold}").mkdir()
        for epoch in range(1, max(snapshots, 1) + 1):
            for parameter in network.parameters():
                parameter.data += drift * torch.randn_like(parameter)
            checkpoint = {
                "network_weights": network.state_dict(),
                "logging": {"mean_fg_dice": [np.float32(0.5)], "val_losses": [np.float64(1)], "lrs": [np.ones(2)]},
                "current_epoch": epoch,
                "init_args": {"configuration": name, "fold": fold, "device": torch.device("cuda")},
                "trainer_name": trainer,
                "inference_allowed_mirroring_axes": tuple(range(len(chosen.patch_size))),
            }
            if snapshots:
                torch.save(checkpoint, folder / f"fold_{fold}" / f"checkpoint_epoch_{epoch:04d}.pth")
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def edit_checkpoint(path, change):
    import torch

    checkpoint = torch.load(path, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, path)


def set_logits(path, logits):
    """Make a checkpoint give these logits everywhere."""
    import torch

    def change(checkpoint):
        for key, value in checkpoint["network_weights"].items():
            if "seg_layers" in key:
                value.copy_(torch.tensor(logits) if key.endswith("bias") else 0)

    edit_checkpoint(path, change)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def noise(shape=(12, 22, 20), seed=0, smooth=1.0):
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), smooth)
    return (field / field.std()).astype(np.float32)


def oblique(spacing=(1, 1, 1)):
    """A NIfTI affine, for `spacing` in (x, y, z)."""
    rotation = nibabel.eulerangles.euler2mat(0.2, -0.15, 0.1)
    return nibabel.affines.from_matvec(rotation * spacing, [11.5, -20.25, 7])


def save(path, array, affine=None):
    """Write a (z, y, x) array as NIfTI."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(np.asarray(array).T, np.eye(4) if affine is None else affine)
    image.set_qform(image.affine, 1)
    image.set_sform(image.affine, 1)
    nibabel.save(image, path)
    return path


def load(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(str(path)))


def reorient(path, orientation):
    """Store a NIfTI file in another axis order; no voxel moves in the world."""
    image = nibabel.load(path).as_reoriented(np.array(orientation))
    save(path, np.array(image.dataobj).T, image.affine)


def make_images(folder, cases=("a", "b"), channels=1, shape=(12, 22, 20), affine=None):
    for number, case in enumerate(cases):
        for channel in range(channels):
            save(folder / f"{case}_{channel:04d}.nii.gz", 100 + 20 * noise(shape, 10 * number + channel), affine)
    return folder


def make_stock_folder(folder, probabilities, labels=LESION, affine=None):
    """What `nnUNetv2_predict --save_probabilities` writes. One label may be given without its background."""
    dataset = dataset_json(labels)
    describe(folder, dataset=dataset)
    for case, heads in probabilities.items():
        heads = np.asarray(heads, np.float32)
        heads = np.stack([1 - heads, heads]) if heads.ndim == 3 else heads
        mask = heads.argmax(0)
        if "regions_class_order" in dataset:
            mask = np.select([heads[2] > 0.5, heads[1] > 0.5, heads[0] > 0.5], [3, 2, 1])
        save(folder / f"{case}.nii.gz", mask.astype(np.uint8), affine)
        np.savez_compressed(folder / f"{case}.npz", probabilities=heads)
        (folder / f"{case}.pkl").write_bytes(b"never to be opened")
    return folder


def blobs(members=4, shape=(10, 24, 22), seed=0, offset=-3.0):
    """Probability maps of members that mostly agree on a few lesions."""
    shared = noise(shape, seed, 1.2)
    logits = [3 * shared + noise(shape, 1000 * seed + m + 1) + offset for m in range(members)]
    return (1 / (1 + np.exp(-np.array(logits)))).astype(np.float32)


def make_members(folder, maps, labels=LESION, affine=None):
    """A stock folder for each member of {case: (members, ...)}."""
    count = len(next(iter(maps.values())))
    return [
        make_stock_folder(folder / f"m{m}", {case: maps[case][m] for case in maps}, labels, affine)
        for m in range(count)
    ]


def table(path):
    return pd.read_csv(path, dtype={"case": str, "label": str, "run": str}, keep_default_na=False, na_values=[""])


def contents(folder):
    """Every file's content, but for those that hold timings. ISA-L packs equal data in more ways than one."""

    def unpacked(path):
        if path.suffix == ".js":
            return re.sub(rb'"bytes": "(.*?)"', lambda m: zlib.decompress(base64.b64decode(m[1])), path.read_bytes())
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()

    files = [path for path in folder.rglob("*") if path.is_file()]
    return {p.relative_to(folder).as_posix(): p.suffix == ".json" or unpacked(p) for p in files}
