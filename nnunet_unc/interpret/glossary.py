"""Each feature's family, and what a high value of it means."""

import re

from nnunet_unc.interpret.radiomics import gldm, glrlm, glszm

_ITEMS = {
    "glrlm": ("straight runs of one grey level", "short", "long", glrlm.NAMES),
    "glszm": ("patches of one grey level", "small", "large", glszm.NAMES),
    "gldm": ("groups of like neighbours", "small", "large", gldm.NAMES),
}
_EMPHASES = {
    "small": "mostly {small} {items}: a fine, uneven texture",
    "large": "some {large} {items}: an even texture",
    "low": "much of the lesion is near its own darkest grey level",
    "high": "much of the lesion is far above its own darkest grey level",
    "small_low": "many {small} {items} near the lesion's darkest level, as in small lesions with little contrast",
    "small_high": "many {small} {items} far above the lesion's darkest level",
    "large_low": "{large} {items} near the lesion's darkest level",
    "large_high": "{large} {items} far above the lesion's darkest level",
    "same_level": "many {items} share a grey level; this grows with the lesion's size",
    "same_level_share": "the {items} fall on few grey levels",
    "same_size": "many {items} are equally {large}; this grows with the lesion's size",
    "same_size_share": "the {items} are all about equally {large}",
    "level_variance": "the {items} differ widely in grey level",
    "size_variance": "the {items} differ widely in how {large} they are",
    "entropy": "the {items} come in many grey levels and sizes",
    "per_voxel": "there are many {items} for the lesion's size: a fine texture",
}
_MEANINGS = {
    "firstorder": {
        "10Percentile|Minimum": "even the lesion's darkest part is bright",
        "90Percentile|Maximum": "the lesion's brightest part is very bright",
        "Mean|Median": "the lesion is bright",
        "RootMeanSquared": "the lesion's intensity is far from 0",
        "Energy|TotalEnergy": "the lesion is large, and its intensity far from 0",
        "Entropy": "the lesion holds many grey levels",
        "Uniformity": "the lesion holds few grey levels",
        "InterquartileRange|Range|Variance|.*AbsoluteDeviation": "the intensity varies widely within the lesion",
        "Kurtosis": "a few voxels are far brighter or darker than the rest",
        "Skewness": "a few voxels are far brighter than the rest",
    },
    "glcm": {
        "Autocorrelation|JointAverage|SumAverage": "most of the lesion is far above its own darkest grey level",
        "ClusterProminence|ClusterTendency|SumSquares": "the lesion has brighter and darker parts",
        "ClusterShade": "the lesion has a small part that is much brighter",
        "Contrast|DifferenceAverage": "neighbouring voxels differ much",
        "DifferenceEntropy|DifferenceVariance": "neighbouring voxels differ by varied amounts",
        "Correlation|MCC|Imc2": "a voxel's grey level says much about its neighbour's",
        "Imc1": "a voxel's grey level says little about its neighbour's",
        "Id|Idm|Idmn|Idn": "neighbouring voxels are alike: a smooth lesion",
        "InverseVariance": "neighbouring voxels mostly differ by one grey level",
        "JointEnergy|MaximumProbability": "a few pairs of grey levels prevail, as in small or even lesions",
        "JointEntropy|SumEntropy": "many pairs of grey levels occur, as in large or varied lesions",
    },
    "ngtdm": {
        "Busyness": "the intensity changes quickly from voxel to voxel",
        "Coarseness": "the intensity changes little from voxel to voxel, or the lesion is tiny",
        "Complexity": "there are many large, quick changes of intensity",
        "Contrast": "the range of intensity is wide, and neighbouring voxels differ much",
        "Strength": "the intensity changes much but slowly",
    },
    "shape(2D)?": {
        "Elongation": "the lesion is as wide as it is long; low values are elongated",
        "Flatness": "the lesion is as thick as it is long; low values are flat",
        "LeastAxisLength": "the lesion is thick",
        "MinorAxisLength": "the lesion is wide",
        "MajorAxisLength|Maximum(3D)?Diameter": "the lesion is long",
        "Maximum2DDiameter.*": "the lesion is long within one plane of the image",
        "(Mesh|Voxel)Volume|(Mesh|Pixel)Surface": "the lesion is large",
        "SurfaceArea|Perimeter": "the lesion has a long border",
        "Sphericity": "the lesion is round and smooth",
        ".*Ratio": "the lesion has much border for its size: it is small, thin or ragged",
    },
    "surroundings": {
        "ShellContrast": "the lesion is brighter than the tissue around it",
        "ShellSD": "the tissue around the lesion is uneven, as at a boundary",
        "NearestLesionDistance": "the next lesion is far away",
    },
}
_FAMILIES = {"firstorder": "intensity", "shape": "shape", "shape2D": "shape", "surroundings": "surroundings"}
_CASE = {"lesions": "the case has many lesions", "lesion_volume": "the case has a large lesion load"}


def describe(feature: str) -> tuple[str, str]:
    """The family (quality, shape, intensity, texture, location, surroundings or patient) and the meaning."""
    kind, _, rest = feature.partition("_")
    if feature == "iou_adj":
        return "quality", "the lesion agrees well with the reference"
    if feature in _CASE:
        return "shape", _CASE[feature]
    if kind == "location":
        return kind, f"the lesion lies in {rest}, far from its centre"
    if kind == "patient":
        return kind, f"the patient has {rest}" if "=" in rest else f"the patient's {rest} is high"
    group, name = ["", *feature.split("_")][-2:]
    family = _FAMILIES.get(group, "texture")
    if group in _ITEMS and name in _ITEMS[group][3]:
        items, small, large, formulas = _ITEMS[group]
        return family, _EMPHASES[formulas[name]].format(items=items, small=small, large=large)
    meanings = (
        text
        for g, own in _MEANINGS.items()
        for n, text in own.items()
        if re.fullmatch(f"({g})_({n})", f"{group}_{name}")
    )
    return family, next(meanings, "see PyRadiomics' definition")
