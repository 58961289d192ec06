"""The columns of the --cases table as numbers for a regression."""

import logging
import re
import unicodedata
from collections.abc import Mapping

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.cohort import MAX_SUBGROUPS
from nnunet_unc.io.tables import is_missing

logger = logging.getLogger(__name__)
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_CAPPED_AGE = "89+"
"""How BIDS tables cap high ages, for privacy. It counts as 89."""


def covariates(columns: Mapping[str, Mapping[str, str]], source: object) -> pd.DataFrame:
    """Turn the columns of a cohort into covariates.

    Args:
        columns: For each column, the cell of each case, as in `Cohort.columns`.
        source: The table's file, for messages.

    Returns:
        Floats, with a row for each case that has any value and NaN where one is missing. A column of numbers gives
        `patient_NAME`. A column of a few words gives `patient_NAME=WORD`, which is 0 or 1, for each word, or for the
        second one if there are two. Other columns give nothing.
    """
    features = {}
    for name, cells in columns.items():
        known = {case: cell for case, cell in cells.items() if not is_missing(cell)}
        words = sorted(set(known.values()))
        numbers = _numbers(known, f"{source}: the column {name!r}")
        if numbers is not None:
            features[f"patient_{name}"] = numbers
        elif 2 <= len(words) <= min(MAX_SUBGROUPS, len(known) // 2):
            if len(words) == 2:
                words = words[1:]  # the first would only mirror it
            for word in words:
                features[f"patient_{name}={word}"] = {case: float(cell == word) for case, cell in known.items()}
        else:
            logger.info(
                "The column %s is no covariate: it holds neither numbers nor 2 to %d groups.", name, MAX_SUBGROUPS
            )
    return pd.DataFrame(features, dtype=float)


def _numbers(cells: Mapping[str, str], where: str) -> dict[str, float] | None:
    """Return the number of each case, or None if at most half of the cells are numbers. The rest must then be, too."""
    texts = {case: unicodedata.normalize("NFKC", cell) for case, cell in cells.items()}  # for full-width digits
    texts = {case: text.removesuffix("+") if text == _CAPPED_AGE else text for case, text in texts.items()}
    others = [text for text in texts.values() if not _NUMBER.fullmatch(text)]
    if len(others) >= len(texts) / 2:
        return None
    if others:
        raise UserError(f"{where} holds numbers and {others[0]!r}. Correct or empty it.")
    _require_one_decimal_mark(list(texts.values()), where)
    return {case: float(text.replace(",", ".")) for case, text in texts.items()}


def _require_one_decimal_mark(cells: list[str], where: str) -> None:
    """Refuse numbers whose commas may separate thousands, and so cannot be taken for decimal marks."""
    with_comma = [cell for cell in cells if "," in cell]
    like_thousands = all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", cell) for cell in with_comma)
    if with_comma and (like_thousands or any("." in cell for cell in cells)):
        raise UserError(
            f"{where} holds {with_comma[0]!r}, whose comma may mark decimals or thousands. Use a decimal point only."
        )
