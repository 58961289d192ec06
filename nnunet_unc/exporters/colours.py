"""The colours of segments, as red, green and blue from 0 to 1. Warm colours are kept for what is uncertain."""

import colorsys

Colour = tuple[float, float, float]
DOUBTFUL_COLOUR = (1.0, 0.6, 0.0)
CANDIDATE_COLOUR = (1.0, 0.2, 0.8)
IGNORE_COLOUR = (0.5, 0.5, 0.5)
_GOLDEN_RATIO = 0.618034
_GREEN = 0.28
_VIOLET = 0.72


def label_colour(index: int) -> Colour:
    """Return the colour of the label at `index` in the dataset. Labels that follow each other differ clearly."""
    hue = _GREEN + (_VIOLET - _GREEN) * (index * _GOLDEN_RATIO % 1)
    return colorsys.hsv_to_rgb(hue, 0.7, (0.9, 0.75, 1.0)[index % 3])
