"""The tests of test_devices.py that compare the device with the CPU."""

import re
import sys
from collections import Counter
from pathlib import Path

from checks.step import Finding, Outcome, Step, Table
from checks.workspace import Workspace

TABLE = Table(
    "Tests of the device",
    "These compare small models of several kinds with the CPU. `--device cpu` runs them on a simulated GPU.",
    ("passed", "failed", "skipped"),
)
_SELECTIONS = {"cuda": "accelerators and cuda", "cpu": "accelerators and pretended and not full"}
_ROOT = Path(__file__).parents[2]


def step(workspace: Workspace) -> Step:
    files = sorted(_ROOT.glob("tests/**/test_devices.py"))
    flags = ["-o", "addopts=", "-p", "no:cacheprovider", "-v", "--tb=short", "--color=no"]  # addopts needs xdist
    flags += ["--basetemp", str(workspace.folder / "pytest"), "-k", _SELECTIONS[workspace.device]]
    environment = workspace.environment(PYTEST_DISABLE_PLUGIN_AUTOLOAD=1, PYTEST_ADDOPTS="")
    return Step("tests of the device", [sys.executable, "-m", "pytest", *files, *flags], 55, environment, TABLE, judge)


def judge(outcome: Outcome) -> Finding:
    """Count the tests. A skipped one is a problem, since pytest skips them all and succeeds if there is no GPU."""
    tests = re.findall(r"^\S+\.py::(.+?) (PASSED|FAILED|ERROR|SKIPPED)", outcome.printed, re.MULTILINE)
    counts = Counter(result for _, result in tests)
    problems = [f"{name} {result.lower()}" for name, result in tests if result in ("FAILED", "ERROR")]
    if counts["SKIPPED"]:
        problems.append(f"{counts['SKIPPED']} tests were skipped")
    if not tests:
        problems.append("no test ran")
    row = (counts["PASSED"], counts["FAILED"] + counts["ERROR"], counts["SKIPPED"])
    return Finding([[str(count) for count in row]], problems)
