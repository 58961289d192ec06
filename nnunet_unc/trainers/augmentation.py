"""The augmentation of Molchanova et al., which seldom interpolates and so seldom blurs a small lesion away."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from batchgeneratorsv2.transforms.spatial.spatial import SpatialTransform
from batchgeneratorsv2.transforms.utils.compose import ComposeTransforms
from batchgeneratorsv2.transforms.utils.pseudo2d import Convert2DTo3DTransform, Convert3DTo2DTransform

_UNCHANGED, _LOSSLESS = 0.5, 0.4  # shares of the patches; the rest get the affine
_INTENSITY = 0.1
_ROTATION = math.radians(9)
_SCALE = 0.1
_SAME_SPACING = 1.25


class LesionPreservingAugmentation:
    """Half the patches stay as they are, 40% get flips, quarter turns and an intensity change, 10% a mild affine.

    Thick slices are turned and rotated only within their plane.
    """

    def __init__(self, patch: Sequence[int], spacing: Sequence[float], mirror_axes: Sequence[int]) -> None:
        self._mirror_axes = mirror_axes
        self._planes = [
            (a + 1, b + 1)
            for a, b in itertools.combinations(range(len(patch)), 2)
            if patch[a] == patch[b] and 1 / _SAME_SPACING <= spacing[a] / spacing[b] <= _SAME_SPACING
        ]
        in_plane = len(patch) == 3 and spacing[0] > 2 * min(spacing)
        affine = SpatialTransform(
            tuple(patch[1:] if in_plane else patch),
            patch_center_dist_from_border=0,
            random_crop=False,
            p_rotation=1,
            rotation=(-_ROTATION, _ROTATION),
            p_scaling=1,
            scaling=(1 - _SCALE, 1 + _SCALE),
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
        if draw < _UNCHANGED:
            return sample
        if draw >= _UNCHANGED + _LOSSLESS:
            return self._affine(**sample)
        flips = [axis + 1 for axis in self._mirror_axes if torch.rand(()) < 0.5]
        plane = self._planes[int(torch.randint(len(self._planes), ()))] if self._planes else None
        turns = int(torch.randint(4, ()))
        for key in ("image", "segmentation"):
            flipped = sample[key].flip(flips)
            sample[key] = flipped.rot90(turns, plane).contiguous() if plane else flipped
        image = sample["image"]
        scale, shift = torch.empty(2, len(image), *[1] * (image.ndim - 1)).uniform_(-_INTENSITY, _INTENSITY)
        return {**sample, "image": image * (1 + scale) + shift}
