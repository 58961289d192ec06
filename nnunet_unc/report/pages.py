"""HTML from templates, with everything that users wrote escaped."""

import base64
import math
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from nnunet_unc import __version__
from nnunet_unc.io.tables import printable
from nnunet_unc.report import formats


def _png(content: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(content).decode()


def render_page(template: str, **content: Any) -> bytes:
    """Fill a file of templates/ with `content` and the package's `version`, and return the page in UTF-8.

    Templates have the filters `number`, `percent`, `fine` and `counted` of `formats`, the filter `png`, which turns
    a picture's bytes into an address, and the test `nan`.
    """
    environment = Environment(loader=PackageLoader("nnunet_unc.report"), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(
        number=formats.number, percent=formats.percent, fine=formats.fine, counted=formats.counted, png=_png
    )
    environment.tests.update(nan=math.isnan)
    return printable(environment.get_template(template).render(version=__version__, **content)).encode()
