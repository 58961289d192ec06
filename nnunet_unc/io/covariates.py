"""Columns of the --cases table as numbers."""

import logging
import re
from collections.abc import Mapping

import pandas as pd

from nnunet_unc.errors import UserError
from nnunet_unc.io.cohort import MAX_SUBGROUPS, UNKNOWN

logger = logging.getLogger(__name__)
_MISSING = {UNKNOWN, "na", "n/a", "#n/a", "nan", "null", "-", "?", ".", "unknown", "missing"}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)


def covariates(columns: Mapping[str, Mapping[str, str]], source: object) -> pd.DataFrame:
    """A row for each case. Numbers stay numbers; a column of a few words becomes one 0/1 column for each word."""
    features = {}
    for name, cells in columns.items():
        known = {case: cell for case, cell in cells.items() if cell.casefold() not in _MISSING}
        numbers = {case: cell for case, cell in known.items() if _NUMBER.fullmatch(cell)}
        if len(numbers) > len(known) / 2:
            if odd := [cell for case, cell in known.items() if case not in numbers]:
                raise UserError(f"{source}: the column {name!r} holds numbers and {odd[0]!r}. Correct or empty it.")
            _require_one_decimal_mark(list(numbers.values()), f"{source}: the column {name!r}")
            features[f"patient_{name}"] = {case: float(cell.replace(",", ".")) for case, cell in numbers.items()}
        elif 1 < len(words := sorted(set(known.values()))) <= min(MAX_SUBGROUPS, len(known) // 2):
            for word in words[len(words) == 2 :]:
                features[f"patient_{name}={word}"] = {case: float(cell == word) for case, cell in known.items()}
        else:
            logger.info(
                "The column %s is no covariate: it holds neither numbers nor 2 to %d groups.", name, MAX_SUBGROUPS
            )
    return pd.DataFrame(features, dtype=float)


def _require_one_decimal_mark(cells: list[str], where: str) -> None:
    commas = [cell for cell in cells if "," in cell]
    thousands = all(re.fullmatch(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}", cell) for cell in commas)
    if commas and (thousands or any("." in cell for cell in cells)):
        raise UserError(
            f"{where} holds {commas[0]!r}, whose comma may mark decimals or thousands. Use a decimal point only."
        )
