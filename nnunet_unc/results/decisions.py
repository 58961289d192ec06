"""A reader's decisions from the review page, and the mask that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nnunet_unc.errors import UserError
from nnunet_unc.io.files import digest
from nnunet_unc.io.labels import LabelScheme
from nnunet_unc.io.tables import NameMatcher, read_table
from nnunet_unc.lesions.components import Components

KINDS = ("lesion", "candidate")
_VERDICTS = {"accept": True, "accepted": True, "reject": False, "rejected": False}


def check_code(case: str, label: str, kind: str, components: Components) -> str:
    """Names these very voxels and their numbers, so that decisions cannot be applied to another result's lesions."""
    voxels = [components.sizes.tolist(), components.means(components.indices).round().tolist()]
    return "v" + digest([case, label, kind, components.shape, voxels])[:10]  # the letter keeps it text in a spreadsheet


@dataclass(frozen=True)
class Decision:
    label: str
    kind: str
    number: int
    accepted: bool
    check: str
    where: str
    """The file and line, for messages."""


def read_decisions(path: Path, cases: Sequence[str], labels: Sequence[str]) -> dict[str, list[Decision]]:
    """Each case's decisions. Rows whose decision is empty are undecided."""
    case_named, label_named = NameMatcher(cases, "case"), NameMatcher(labels, "label")
    found: dict[tuple[str, str, str, int], Decision] = {}
    for where, row in read_table(path, ["case", "label", "kind", "number", "decision"]):
        if not (verdict := row["decision"].casefold()):
            continue
        kind, number = row["kind"].casefold(), row["number"].replace(",", ".").removesuffix(".00").removesuffix(".0")
        if verdict not in _VERDICTS:
            raise UserError(f"{where}: the decision {row['decision']!r} is neither accept nor reject. Correct it.")
        if kind not in KINDS or not (number.isdecimal() and len(number) < 10):
            raise UserError(f"{where}: {row['kind']!r} number {row['number']!r} is no lesion or candidate. Correct it.")
        label = label_named(row["label"], where)
        decision = Decision(label, kind, int(number), _VERDICTS[verdict], row.get("check", "").lower(), where)
        earlier = found.setdefault((case_named(row["case"], where), label, kind, decision.number), decision)
        if earlier.accepted != decision.accepted:
            raise UserError(f"{where} contradicts {earlier.where}. Keep one of them.")
    by_case: dict[str, list[Decision]] = {}
    for (case, *_), decision in sorted(found.items()):
        by_case.setdefault(case, []).append(decision)
    return by_case


def corrected(
    mask: np.ndarray,
    case: str,
    decisions: Sequence[Decision],
    findings: Mapping[tuple[str, str], Components],
    labels: LabelScheme,
) -> np.ndarray:
    """The mask without rejected lesions and with accepted candidates. `findings` is keyed by label and kind."""
    result = mask.flatten()
    for (label, kind), components in sorted(findings.items(), key=lambda item: KINDS.index(item[0][1])):
        changed, code = np.zeros(len(components), bool), check_code(case, label, kind, components)
        for decision in (d for d in decisions if (d.label, d.kind) == (label, kind)):
            if decision.check not in ("", code) or not 1 <= decision.number <= len(components):
                raise UserError(
                    f"{decision.where}: this result has no such {kind} in {case}. "
                    "Apply decisions to the folder that was reviewed."
                )
            changed[decision.number - 1] = decision.accepted == (kind == "candidate")
        voxels, index = components.select(changed).indices, labels.index(label)
        if kind == "candidate":
            result[voxels] = np.where(labels.mask(result[voxels], label), result[voxels], labels.painted[index])
            continue
        voxels = voxels[labels.mask(result[voxels], label)]
        before, result[voxels] = result[voxels], 0
        for other, value in zip(labels.names, labels.painted, strict=True):  # back to a region around it, if any
            if value not in labels.values[index]:
                result[voxels[labels.mask(before, other)]] = value
    return result.reshape(mask.shape)
