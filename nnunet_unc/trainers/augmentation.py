"""The augmentation of Molchanova et al., which seldom interpolates and so seldom blurs a small lesion away."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform

_UNCHANGED_SHARE, _LOSSLESS_SHARE = 0.5, 0.4  # of the patches; the rest get the affine
_MAX_INTENSITY_CHANGE = 0.1
_MAX_ROTATION = math.radians(9)
_MAX_SCALING = 0.1
_MAX_SPACING_RATIO = 1.25


class LesionPreservingAugmentation:
    """Half the patches stay as they are, 40% get flips, quarter turns and an intensity change, 10% a mild affine.

    Thick slices are turned and rotated only within their plane.

    Args:
        patch: The shape of a patch, with two or three axes.
        spacing: The spacing along the same axes.
        mirror_axes: The axes of the patch that may be flipped.
    """

    def __init__(self, patch: Sequence[int], spacing: Sequence[float], mirror_axes: Sequence[int]) -> None:
        self._mirror_axes = mirror_axes
        self._square_planes = [
            (a + 1, b + 1)
            for a, b in itertools.combinations(range(len(patch)), 2)
            if patch[a] == patch[b] and 1 / _MAX_SPACING_RATIO <= spacing[a] / spacing[b] <= _MAX_SPACING_RATIO
        ]
        in_plane = len(patch) == 3 and spacing[0] > 2 * min(spacing)
        affine = SpatialTransform(
            tuple(patch[1:] if in_plane else patch),
            patch_center_dist_from_border=0,
            random_crop=False,
            p_rotation=1,
            rotation=(-_MAX_ROTATION, _MAX_ROTATION),
            p_scaling=1,
            scaling=(1 - _MAX_SCALING, 1 + _MAX_SCALING),
            p_synchronize_scaling_across_axes=1,
            bg_style_seg_sampling=False,
            mode_seg="nearest",
            border_mode_seg="constant",
            padding_value_seg=-1,
        )
        self._affine = ComposeTransforms(
            [Convert3DTo2DTransform(), affine, Convert2DTo3DTransform()] if in_plane else [affine]
        )

    def __call__(self, **sample: Any) -> dict[str, Any]:
        draw = torch.rand(()).item()
        if draw < _UNCHANGED_SHARE:
            return sample
        if draw >= _UNCHANGED_SHARE + _LOSSLESS_SHARE:
            return self._affine(**sample)
        flips = [axis + 1 for axis in self._mirror_axes if torch.rand(()) < 0.5]
        plane = self._square_planes[int(torch.randint(len(self._square_planes), ()))] if self._square_planes else None
        turns = int(torch.randint(4, ()))
        for key in ("image", "segmentation"):
            flipped = sample[key].flip(flips)
            sample[key] = flipped.rot90(turns, plane).contiguous() if plane else flipped
        image = sample["image"]
        one_per_channel = (len(image), *[1] * (image.ndim - 1))
        scale, shift = torch.empty(2, *one_per_channel).uniform_(-_MAX_INTENSITY_CHANGE, _MAX_INTENSITY_CHANGE)
        return {**sample, "image": image * (1 + scale) + shift}
