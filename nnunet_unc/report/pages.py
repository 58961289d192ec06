"""HTML from templates, with everything that users wrote escaped."""

import base64
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_unc import __version__


def _number(value: float, digits: int = 2) -> str:
    return "n/a" if math.isnan(value) else f"{value:,.{digits}f}"


def _percent(value: float) -> str:
    """To a tenth of a per cent, and to two significant digits below one per cent."""
    if math.isnan(value):
        return "n/a"
    digits = min(1 - math.floor(math.log10(100 * value)), 6) if 0 < value < 0.01 else 1
    return f"{100 * value:.{digits}f}%"


def _png(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def render_page(template: str, **content: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("nnunet_unc.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(number=_number, percent=_percent, png=_png)
    environment.tests.update(nan=math.isnan)
    return environment.get_template(template).render(version=__version__, **content).encode("utf-8", "replace")
