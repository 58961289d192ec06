"""Features and targets in words."""

import math
import re
from typing import NamedTuple

from nnunet_unc.interpret.radiomics import gldm, glrlm, glszm
from nnunet_unc.metrics.table import lesion_measures

_ITEMS = {
    "glrlm": ("straight runs of one grey level", "short", "long", glrlm.NAMES),
    "glszm": ("patches of one grey level", "small", "large", glszm.NAMES),
    "gldm": ("groups of like neighbours", "small", "large", gldm.NAMES),
}
"""For the three families that count items: the items, the words for a small and a large one, and the features."""
_EMPHASES = {
    "small": "mostly {small} {items}: a fine, uneven texture",
    "large": "some {large} {items}: an even texture",
    "low": "much of the lesion is near its own darkest grey level",
    "high": "much of the lesion is far above its own darkest grey level",
    "small_low": "many {small} {items} near the lesion's darkest level: little contrast",
    "small_high": "many {small} {items} far above the lesion's darkest level",
    "large_low": "{large} {items} near the lesion's darkest level",
    "large_high": "{large} {items} far above the lesion's darkest level",
    "same_level": "many {items} share a grey level",
    "same_level_share": "the {items} fall on few grey levels",
    "same_size": "many {items} are equally {large}",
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
        "JointEnergy|MaximumProbability": "a few pairs of grey levels prevail: an even lesion",
        "JointEntropy|SumEntropy": "many pairs of grey levels occur: a varied lesion",
    },
    "ngtdm": {
        "Busyness": "the intensity changes quickly from voxel to voxel",
        "Coarseness": "the intensity changes little from voxel to voxel",
        "Complexity": "there are many large, quick changes of intensity",
        "Contrast": "the range of intensity is wide, and neighbouring voxels differ much",
        "Strength": "the intensity changes much but slowly",
    },
    "shape(2D)?": {
        "Elongation": "the lesion is as wide as it is long, not elongated",
        "Flatness": "the lesion is as thick as it is long, not flat",
        "LeastAxisLength": "the lesion is thick",
        "MinorAxisLength": "the lesion is wide",
        "MajorAxisLength|Maximum(3D)?Diameter": "the lesion is long",
        "Maximum2DDiameter.*": "the lesion is long within one plane of the image",
        "(Mesh|Voxel)Volume|(Mesh|Pixel)Surface": "the lesion is large",
        "SurfaceArea|Perimeter": "the lesion has a long border",
        "Sphericity": "the lesion is round and smooth",
        ".*Ratio": "the lesion has much border for its volume",
    },
    "surroundings": {
        "ShellContrast": "the lesion is brighter than the tissue around it",
        "ShellSD": "the tissue around the lesion is uneven, as at a boundary",
        "NearestLesionDistance": "the next lesion is far away",
    },
}
"""By family and by feature. Both keys are regular expressions."""
_FAMILIES = {"firstorder": "intensity", "shape": "shape", "shape2D": "shape", "surroundings": "surroundings"}
_CASE = {"lesions": "the case has many lesions", "lesion_volume": "the case has a large lesion load"}


class Target(NamedTuple):
    """A column that is explained: its `name` within a sentence, its `definition`, and the `limits` of its values."""

    name: str
    definition: str
    limits: tuple[float, float] = (-math.inf, math.inf)


_TARGETS = {
    "lsu": Target(
        "LSU",
        "LSU (lesion structural uncertainty) is how much the ensemble's members, its single networks, disagree about a "
        "lesion: 0 if all draw it alike, and near 1 if few of them find it.",
        (0, 1),
    ),
    "psu": Target(
        "PSU",
        "PSU (patient structural uncertainty) is how much the ensemble's members, its single networks, disagree about "
        "a scan's whole mask: 0 if all draw it alike, and 1 if none overlaps it.",
        (0, 1),
    ),
    "mean_entropy": Target(
        "mean entropy",
        "Mean entropy is how undecided the model is about the voxels that it marks: 0 if their probabilities are 0 or "
        "1, and highest if they are even.",
        (0, math.inf),
    ),
}


def describe_target(column: str) -> Target:
    """Describe a column of lesions.csv or cases.csv."""
    if column in _TARGETS:
        return _TARGETS[column]
    name = column.replace("_", " ")
    sentences = [f"What is explained here is {name}, the result's column {column}."]
    sentences += [measure.definition for measure in lesion_measures() if measure.name == column]
    return Target(name, " ".join(sentences))


def short_name(feature: str) -> str:
    """Return a feature's name as a page shows it."""
    return "adjusted IoU" if feature == "iou_adj" else feature.replace("original_", "").replace("_", " ")


class Description(NamedTuple):
    """A feature in words.

    Attributes:
        family: quality, shape, intensity, texture, location, surroundings or patient.
        meaning: what a high value means, as a clause.
    """

    family: str
    meaning: str


def measures_size(feature: str) -> bool:
    """Say whether a feature is size itself: a volume, an area in 2D, or the number of a case's lesions."""
    return feature in _CASE or bool(re.search(r"_shape(2D)?_((Mesh|Voxel)Volume|(Mesh|Pixel)Surface)$", feature))


def describe(feature: str) -> Description:
    """Describe a column of features.csv, such as "FLAIR_original_glcm_Contrast"."""
    kind, _, rest = feature.partition("_")
    if feature == "iou_adj":
        return Description("quality", "the lesion agrees well with the reference")
    if feature in _CASE:
        return Description("shape", _CASE[feature])
    if kind == "location":
        return Description(kind, f"the lesion lies in {rest}, far from its centre")
    if kind == "patient":
        return Description(kind, f"the patient has {rest}" if "=" in rest else f"the patient's {rest} is high")
    rest, _, name = feature.rpartition("_")
    group = rest.rpartition("_")[2]
    return Description(_FAMILIES.get(group, "texture"), _meaning(group, name))


def _meaning(group: str, name: str) -> str:
    """Look up a feature by PyRadiomics' names, such as "glcm" and "Contrast"."""
    if group in _ITEMS:
        items, small, large, formulas = _ITEMS[group]
        if name in formulas:
            return _EMPHASES[formulas[name]].format(items=items, small=small, large=large)
    for groups, meanings in _MEANINGS.items():
        for names, meaning in meanings.items():
            if re.fullmatch(groups, group) and re.fullmatch(names, name):
                return meaning
    return f"{group} {name} is high (see PyRadiomics' definition)"
