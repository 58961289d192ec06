"""HTML from templates, with everything that users wrote escaped."""

import base64
import math
import operator
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_unc import __version__


def _number(value: float, digits: int = 2) -> str:
    return "n/a" if math.isnan(value) else f"{value:,.{digits}f}"


def _decimals(value: float, least: int) -> int:
    return min(max(1 - math.floor(math.log10(abs(value))), least), 6) if abs(value) > 1e-12 else least


def _percent(value: float) -> str:
    return "n/a" if math.isnan(value) else f"{100 * value:.{_decimals(100 * value, 1)}f}%"


def _fine(value: float) -> str:
    """Three decimals, and two significant digits where that shows too little."""
    return _number(value, _decimals(value, 3))


def _png(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def render_page(template: str, **content: Any) -> bytes:
    environment = Environment(
        loader=PackageLoader("nnunet_unc.report"),
        autoescape=True,
        undefined=StrictUndefined,
    )
    environment.filters.update(number=_number, percent=_percent, fine=_fine, png=_png)
    environment.tests.update(nan=math.isnan, contains=operator.contains)
    return environment.get_template(template).render(version=__version__, **content).encode("utf-8", "replace")
