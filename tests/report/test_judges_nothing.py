"""The pages of `report`, `explain`, `triage` and `audit` lay verdicts out, and reach none.

Nearly every verdict compares a number with a limit by <, <=, > or >=. So such a comparison must either count items, or
be listed here. This does not see a decision that is made with ==, `max` or `sorted`.
"""

import ast
from pathlib import Path

from jinja2 import Environment, nodes

import nnunet_unc.report

REPORT = Path(nnunet_unc.report.__file__).parent
LAYOUT_IN_CODE = {
    "_resize(cut.mask, height, width, PIL.Image.Resampling.BOX) > 0",  # a thumbnail's mask
    "0 < value < 1",  # the format of a volume
    "tick >= 1",  # the format of a tick
    "max(0.5, 2 * triage.limit.risk) >= RISKS",  # the range of an axis
    "model.scans_per_patient > 1",  # whether the method's level is exact
}
LAYOUT_IN_TEMPLATES = {
    ("n_cases", 1),
    ("seeds", 1),
    ("lesions", 1),  # a plural
    ("min_lesion_voxels", 1),  # whether a setting is worth naming
    ("n_patients", "max_groups"),  # how the jackknife was done
    ("p_holm", 0.001),  # the format of a p-value
    ("threshold", 0.999),  # the format of a confidence
}


def test_the_code_compares_no_number_with_a_limit():
    paths = [*REPORT.glob("scores/*.py"), *REPORT.glob("explanation*.py"), REPORT / "triage.py", REPORT / "audit.py"]
    statements = [node for path in paths for node in ast.parse(path.read_bytes()).body]
    found = set()
    for statement in statements:
        if getattr(statement, "name", None) == "Slice":  # it reads images
            continue
        for node in ast.walk(statement):
            if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE):
                sides = [ast.unparse(side) for side in (node.left, *node.comparators)]
                if not any(side.startswith("len(") for side in sides):
                    found.add(ast.unparse(node))
    assert found == LAYOUT_IN_CODE, "A verdict belongs in evaluation/verdicts/, or for explain in interpret/."


def name_of(node):
    """The name of a variable, an attribute or a filter, or the value of a constant."""
    return next((getattr(node, field) for field in ("name", "attr", "value") if hasattr(node, field)), repr(node))


def test_the_templates_compare_no_number_with_a_limit():
    found = set()
    for path in [*REPORT.glob("templates/*.html"), REPORT / "templates/audit/page.html"]:
        for node in Environment(autoescape=True).parse(path.read_text("utf-8")).find_all(nodes.Compare):
            sides = (name_of(node.expr), name_of(node.ops[0].expr))
            if node.ops[0].op in ("lt", "lteq", "gt", "gteq") and "length" not in sides:
                found.add(sides)
    assert found == LAYOUT_IN_TEMPLATES, "A verdict belongs in evaluation/verdicts/, or for explain in interpret/."
