"""The report in Markdown, which is written anew after each step, and the log."""

import re
import time
from collections.abc import Sequence
from pathlib import Path

from checks.schedule import Stage
from checks.step import Finding, Outcome, Step

_FOLDERS_OF_A_PATH = re.compile(r"(?<![\w.])/(?:[^\s/'\"]+/)+")
_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception): .*", re.MULTILINE)
_MAX_CAUSE = 300  # characters


class Report:
    """What the steps have found so far.

    Args:
        folder: Where report.md and log.txt are written.
        stages: All steps. Those that have not been added are listed as unfinished.
        introduction: A line about the options of the check.
        private: Folders to keep out of the report, even if their names have spaces.
    """

    def __init__(self, folder: Path, stages: Sequence[Stage], introduction: str, private: Sequence[Path] = ()) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / "report.md"
        self._log = folder / "log.txt"
        self._log.write_text("")
        self._steps = [step for stage in stages for step in stage]
        self._introduction = introduction
        self._private = [str(path) for path in (*private, Path(__file__).parents[2], Path.home()) if path.name]
        self._findings: dict[str, Finding] = {}
        self._seconds: dict[str, float] = {}
        self._start = time.monotonic()

    @property
    def passed(self) -> bool:
        """Whether every step has ended and met its criteria."""
        return all(map(self._has_passed, self._steps))

    def add(self, step: Step, outcome: Outcome) -> str:
        """Judge a step, rewrite the files, and return a line for the terminal."""
        self._findings[step.name] = _judge(step, outcome)
        self._seconds[step.name] = outcome.seconds
        line = f"{step.name} ({outcome.seconds:.0f} s): {self._result(step)}"
        with self._log.open("a", encoding="utf-8") as log:
            log.write(f"===== {line}\n{outcome.printed}\n")
        self.write()
        return line

    def write(self) -> None:
        self.path.write_text(self.markdown(), encoding="utf-8")

    def markdown(self) -> str:
        verdict = "Passed" if self.passed else "Not passed"
        count = f"{sum(map(self._has_passed, self._steps))} of {len(self._steps)} steps passed"
        summary = f"**{verdict}**: {count} in {time.monotonic() - self._start:.0f} s. {self._introduction}"
        blocks = ["# nnunet-unc device check", summary]
        ended = [step for step in self._steps if step.name in self._findings]
        for table in dict.fromkeys(step.table for step in ended if step.table):
            rows = [row for step in ended if step.table == table for row in self._findings[step.name].rows]
            blocks += [f"## {table.title}", table.explanation, _markdown_table(table.columns, rows)]
        steps = [(step.name, f"{self._seconds.get(step.name, 0):.0f}", self._result(step)) for step in self._steps]
        blocks += ["## Steps", _markdown_table(("step", "seconds", "result"), steps)]
        return self._without_paths("\n\n".join(filter(None, blocks)) + "\n")

    def _has_passed(self, step: Step) -> bool:
        return step.name in self._findings and not self._findings[step.name].problems

    def _result(self, step: Step) -> str:
        if step.name not in self._findings:
            return "unfinished"
        problems = self._findings[step.name].problems
        return f"FAILED: {'; '.join(problems)}" if problems else "passed"

    def _without_paths(self, text: str) -> str:
        for folder in self._private:
            text = text.replace(f"{folder}/", "")
        return _FOLDERS_OF_A_PATH.sub("", text)


def _judge(step: Step, outcome: Outcome) -> Finding:
    """Return the step's finding, in which a timeout or a crash is the first problem."""
    try:
        finding = step.judge(outcome)
    except Exception as error:  # output that cannot be read must not cost the later steps
        finding = Finding(problems=[f"its output could not be read ({error!r})"])
    if outcome.status == 0:
        return finding
    ending = "timed out" if outcome.status is None else f"exit status {outcome.status} ({_cause(outcome.printed)})"
    return Finding(finding.rows, [ending, *finding.problems])


def _cause(printed: str) -> str:
    """Return the first exception, or else the last line. Later exceptions are mostly those of orphaned workers."""
    lines = _EXCEPTION.findall(printed) or printed.strip().splitlines()[-1:] or ["no output"]
    return lines[0][:_MAX_CAUSE]


def _markdown_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(cell.replace("|", r"\|").split()) for cell in cells) + " |"

    return "\n".join([line(columns), "|---" * len(columns) + "|", *map(line, rows)])
