"""Independent answers: stock nnU-Net, and slow literal versions of the definitions."""

import numpy as np
from scipy import ndimage


def stock_probabilities(model, files, folds, checkpoint="checkpoint_final.pth", previous=None, exact=True, **options):
    """What stock nnU-Net gives, (heads, ...) in its reader's order, and its mask.

    With `exact`, its tiles are blended in float64: its own float16 loses the image's corners.
    """
    import torch
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.inference.sliding_window_prediction import compute_gaussian

    class Float64Predictor(nnUNetPredictor):
        def _internal_predict_sliding_window_return_logits(self, data, slicers, do_on_device=True):
            patch = tuple(self.configuration_manager.patch_size)
            gaussian = compute_gaussian(patch, dtype=torch.float64, device=torch.device("cpu"))
            logits = torch.zeros(self.label_manager.num_segmentation_heads, *data.shape[1:], dtype=torch.float64)
            weights = torch.zeros(data.shape[1:], dtype=torch.float64)
            for window in slicers:
                logits[window] += self._internal_maybe_mirror_and_predict(data[window][None].contiguous())[0] * gaussian
                weights[window[1:]] += gaussian
            return logits / weights

    predictor = (Float64Predictor if exact else nnUNetPredictor)(
        device=torch.device("cpu"), allow_tqdm=False, **options
    )
    predictor.initialize_from_trained_model_folder(str(model), folds, checkpoint)
    reader = predictor.plans_manager.image_reader_writer_class()
    image, properties = reader.read_images([str(file) for file in files])
    earlier = reader.read_seg(str(previous))[0] if previous else None
    mask, probabilities = predictor.predict_single_npy_array(
        image, properties, earlier, save_or_return_probabilities=True
    )
    return probabilities, mask


def as_stock_reads(model, path):
    """One of our maps in the order of the model's reader."""
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    return PlansManager(str(model / "plans.json")).image_reader_writer_class().read_seg(str(path))[0][0]


def components(mask, connectivity=18, smallest=1):
    numbers, count = ndimage.label(mask, ndimage.generate_binary_structure(3, {6: 1, 18: 2, 26: 3}[connectivity]))
    return [part for part in (numbers == number for number in range(1, count + 1)) if part.sum() >= smallest]


def iou(a, b):
    return (a & b).sum() / (a | b).sum() if (a | b).any() else 1.0


def union(parts, shape):
    return np.any([np.zeros(shape, bool), *parts], axis=0)


def agreement(lesion, members):
    """LSU, votes and volume_cv of one lesion against each member's list of components."""
    best = [
        max([(iou(lesion, part), part.sum()) for part in parts if (lesion & part).any()], default=(0, 0))
        for parts in members
    ]
    ious, volumes = np.array(best).T
    cv = volumes.std() / volumes.mean() if volumes.any() else np.nan
    return [1 - ious.mean(), (ious > 0).sum(), cv]


def adjusted_iou(lesion, predicted, reference):
    touched = union([part for part in reference if (part & lesion).any()], lesion.shape)
    others = union(predicted, lesion.shape) & ~lesion
    return (lesion & touched).sum() / (lesion | (touched & ~others)).sum()
