// The left side: the progress over all cases, their list, and the selected one.
// Takes from dom.js, cohort.js, geometry.js and table.js.
"use strict";

const CASE_MARKS = /** @type {const} */ (["checked", "unusable"]);

/**
 * Return the column that the cases are ordered by: the verdict of triage, the expected Dice, or else the confidence.
 * @param {Scan[]} scans
 * @returns {Column<Scan>}
 */
function priorityColumn(scans) {
  if (scans[0].verdict) {
    return {
      title: "Triage",
      hint: "The verdict of triage",
      valueOf: scan => scan.rank,
      textOf: scan => scan.verdict ?? "",
    };
  }
  const hasEstimates = scans.some(scan => scan.expectedDice !== null);
  /** @param {Scan} scan */
  const valueOf = scan => (hasEstimates ? scan.expectedDice : scan.confidence);
  const meaning = hasEstimates ? "The calibration's expected Dice" : "The model's own guess at the Dice";
  return {
    title: hasEstimates ? "Exp. Dice" : "Sure",
    hint: `${meaning}; ! marks an odd image`,
    valueOf,
    textOf: scan => (scan.reasons.length ? "! " : "") + fixed(valueOf(scan), 2),
  };
}

class CasePane {
  /** @param {Page} page */
  constructor(page) {
    const { worklist, decisions, cohort, actions } = page;
    this.page = page;
    /** @type {string | null} */
    this.shownPoints = null;
    /** @param {Scan} scan */
    const markOf = scan => decisions.on(scan).decision;
    /** @param {Scan} scan */
    const shareDone = scan => (markOf(scan) ? 2 : worklist.progress([scan]).share);
    /** @type {Column<Scan>[]} */
    const columns = [
      { title: "Case", valueOf: scan => scan.name, textOf: scan => scan.name },
      priorityColumn(cohort.scans),
      {
        title: "Done",
        hint: "The share of its expected error that you have dealt with",
        valueOf: shareDone,
        textOf: scan => markOf(scan) || (scan.findings.length ? percent(shareDone(scan)) : "empty"),
      },
    ];
    this.table = new Table(byId("cases"), columns, {
      classOf: markOf,
      onChoose: scan => page.update(() => worklist.open(scan)),
      onSort: order =>
        page.update(() => {
          worklist.caseOrder = order;
        }),
    });
    byId("case-note").oninput = () => actions.writeNote(required(worklist.scan).subject, byId("case-note").value);
  }

  render() {
    const { worklist, decisions } = this.page;
    const { scan } = worklist;
    const { decision, note } = decisions.on(scan);
    this.table.render(worklist.scans(), scan);
    this.renderProgress();
    byId("case-name").textContent = scan?.name ?? "";
    byId("reasons").textContent = scan?.reasons.join(" ") ?? "";
    byId("volumes").replaceChildren(...(scan?.labels.map(label => paragraph(this.describe(scan, label))) ?? []));
    fillInput(byId("case-note"), note);
    for (const mark of CASE_MARKS) {
      byId(mark).ariaPressed = String(decision === mark);
      byId(mark).disabled = !scan;
    }
    byId("case-note").disabled = !scan;
    this.renderPoints(scan ? decisions.pointsOf(scan) : []);
  }

  /** An unusable case holds no error that anyone will use, so it leaves the total. */
  renderProgress() {
    const { worklist, decisions, cohort } = this.page;
    const usable = cohort.scans.filter(scan => decisions.on(scan).decision !== "unusable");
    const { share, left } = worklist.progress(usable);
    const marked = cohort.scans.filter(scan => !worklist.isUndecided(scan)).length;
    fillProgress(
      byId("all-progress"),
      share,
      `${marked} of ${counted(cohort.scans.length, "case")} done`,
      `All cases: ${percent(share)} of the expected error dealt with, ` +
        `${amount(left)} ${worklist.errorUnit} left.${this.caution()}`,
    );
  }

  /** Warn if the expected error of any label's lesions comes from probabilities that nothing has corrected. */
  caution() {
    const estimates = this.page.cohort.scans.flatMap(scan => scan.labels.map(label => label.findings.lesion.estimate));
    if (estimates.includes("raw")) return " Without a calibration, that may be far too low.";
    return estimates.includes("unchanged") ? " Without a recalibration, that may be too low." : "";
  }

  /**
   * Give a label's volume and count as the model has them, with the calibration's intervals if there are any.
   * @param {Scan} scan
   * @param {ReviewData.Label} label
   */
  describe(scan, label) {
    const { unit } = this.page.cohort;
    const level = this.page.data.levels[label.name];
    const { scores } = label;
    /** @type {(low?: number, high?: number) => string} */
    const interval = (low, high) => {
      if (low === undefined || high === undefined) return "";
      const name = level ? `${percent(level)} interval` : "interval";
      return ` (${name} ${amount(low)} to ${amount(high)})`;
    };
    const volume =
      `${amount(scan.maskVolume(label))} ${unit}` +
      interval(scores[`volume_low_${unit}`], scores[`volume_high_${unit}`]);
    const count = counted(scores.lesions, "lesion") + interval(scores.lesions_low, scores.lesions_high);
    const dice = scores.expected_dice !== undefined ? ` Expected Dice ${fixed(scores.expected_dice, 2)}.` : "";
    return `${scan.labels.length > 1 ? label.name : "Predicted"}: ${volume} in ${count}.${dice}`;
  }

  /**
   * The list is made anew only when points come or go, since the reader may be typing in it.
   * @param {MissedRow[]} points
   */
  renderPoints(points) {
    const ids = points.map(subjectId).join("\n");
    if (ids !== this.shownPoints) {
      this.shownPoints = ids;
      byId("points").replaceChildren(...points.map((point, index) => this.pointItem(point, index + 1)));
    }
    byId("points")
      .querySelectorAll("input")
      .forEach((input, index) => fillInput(input, points[index].note));
  }

  /**
   * @param {MissedRow} point
   * @param {number} number
   */
  pointItem({ label, voxel }, number) {
    const { actions, viewer, worklist } = this.page;
    const scan = required(worklist.scan);
    const subject = scan.pointSubject(label, voxel);
    const goThere = () => viewer.goTo(new Geometry(scan.geometry).pointOf(voxel));
    const link = element(
      "button",
      { onclick: goThere, title: `${label}, voxel ${voxel.join(" ")}` },
      `Missed ${number}`,
    );
    const note = element("input", { placeholder: "Note" });
    note.oninput = () => actions.writeNote(subject, note.value);
    const remove = element("button", { title: "Remove" }, "×");
    remove.onclick = event => event.detail > 1 || actions.removePoint(subject);
    return element("li", {}, link, note, remove);
  }
}
