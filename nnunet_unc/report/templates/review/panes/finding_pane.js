// The right side: the selected finding, the progress within its case, and the list. Takes from dom.js and table.js.
"use strict";

const EFFECTS = {
  lesion: { accept: "keep it", reject: "remove it" },
  candidate: { accept: "add it", reject: "leave it out" },
};
/** @type {Record<ReviewData.Estimate, string>} */
const ESTIMATES = {
  p_real: "calibrated",
  recalibrated: "mean calibrated probability",
  unchanged: "mean probability, not recalibrated",
  raw: "mean probability, not calibrated",
};
const NEXT_FEW = 10;
const MAX_VOXELS_NAMED = 999; // of a larger finding, the millilitres say enough
const MEASURES_PER_LINE = 2;

/**
 * Print a finding's value of a measure, with the measure's title and unit.
 * @param {ReviewData.Measure} measure
 * @param {number} value
 */
function measureText({ title, style, unit }, value) {
  if (style === "percent") return `${title} ${percent(value)}`;
  const roundsToZero = value !== 0 && Math.abs(value) < 0.005;
  const digits = roundsToZero ? value.toPrecision(1) : fixed(value, style === "count" ? 0 : 2);
  return `${title} ${digits} ${unit}`.trim();
}

class FindingPane {
  /** @param {Page} page */
  constructor(page) {
    const { worklist, decisions, cohort, actions } = page;
    this.page = page;
    this.progress = worklist.progress([]);
    // The votes come first. Every finding gets room for all measures, so that the buttons below stay put.
    this.measureLines = Math.ceil((1 + page.data.measures.length) / MEASURES_PER_LINE);
    byId("facts").style.setProperty("--measure-lines", String(this.measureLines));
    /** @param {Finding} finding */
    const decisionOn = finding => decisions.on(finding).decision;
    /** @param {Finding} finding */
    const errorOf = finding => finding.expectedError(worklist.rankBy);
    /** @type {Column<Finding>[]} */
    const columns = [
      {
        title: "Finding",
        valueOf: finding => finding.scan.labels.indexOf(finding.label) * 2 ** 32 + finding.value,
        textOf: finding => finding.name + (decisions.on(finding).note ? " ✎" : ""),
      },
      {
        title: cohort.unit,
        hint: "Its volume",
        descending: true,
        valueOf: finding => finding.volume,
        textOf: finding => amount(finding.volume),
      },
      {
        title: "Real",
        hint: "The estimated chance that it is real",
        valueOf: finding => finding.real,
        textOf: finding => percent(finding.real),
      },
      {
        title: "LSU",
        hint: "0 if all members draw the same lesion, 1 if none does",
        descending: true,
        valueOf: finding => finding.measure("lsu"),
        textOf: finding => fixed(finding.measure("lsu"), 2),
      },
      {
        title: "Error",
        hint: "Its share of the case's expected error",
        descending: true,
        valueOf: errorOf,
        textOf: finding => `${fixed((100 * errorOf(finding)) / (this.progress.total || 1), 1)}%`,
      },
      { title: "Decision", valueOf: decisionOn, textOf: decisionOn },
    ];
    // The names of several labels need the room of this column.
    const listsLsu = cohort.labelNames.length === 1 && cohort.scans.some(scan => scan.members > 1);
    this.table = new Table(
      byId("findings"),
      columns.filter(({ title }) => listsLsu || title !== "LSU"),
      {
        classOf: decisionOn,
        onChoose: finding => page.update(() => worklist.select(finding.scan, finding)),
        onSort: order =>
          page.update(() => {
            worklist.findingOrder = order;
            worklist.restart();
          }),
      },
    );
    /** @type {[string, string][]} */
    const labels = cohort.labelNames.map(name => [name, name]);
    fillSelect(byId("label"), [["", "All labels"], ...labels], "");
    byId("label").hidden = cohort.labelNames.length === 1;
    byId("note").oninput = () => actions.writeNote(required(worklist.finding).subject, byId("note").value);
  }

  render() {
    const { worklist, decisions } = this.page;
    const { scan, finding } = worklist;
    const { decision, note } = decisions.on(finding);
    const listed = worklist.findings();
    this.progress = worklist.progress(scan ? [scan] : []);
    this.table.render(listed, finding);
    byId("heading").textContent = byId("heading").title = this.heading(listed);
    this.renderFacts();
    for (const verdict of /** @type {const} */ (["accept", "reject"])) {
      byId(verdict).disabled = !finding;
      byId(verdict).ariaPressed = String(decision === verdict);
      byTag(byId(verdict), "small").textContent = finding ? EFFECTS[finding.kind][verdict] : "";
    }
    byId("note").disabled = !finding;
    byId("clear").disabled = !decision;
    byId("undo").disabled = !decisions.done.length;
    byTag(byId("undo"), "small").textContent = decisions.done.at(-1)?.title ?? "";
    fillInput(byId("note"), note);
    byId("shown").textContent = `${listed.length} of ${scan?.findings.length ?? 0} listed`;
    this.renderProgress(listed.filter(each => worklist.isUndecided(each)));
  }

  /** @param {Finding[]} listed */
  heading(listed) {
    const { scan, finding } = this.page.worklist;
    if (!scan) return "No case matches";
    if (finding) return `${scan.name} · ${finding.name}`;
    if (listed.length) return `${scan.name} · all decided`;
    return `${scan.name} · ${scan.findings.length ? "nothing listed" : "nothing found"}`;
  }

  renderFacts() {
    const { scan, finding } = this.page.worklist;
    const { unit } = this.page.cohort;
    const { scene, focus } = this.page.viewer;
    if (!finding) {
      const advice = ["Look through the scan for missed lesions.", "Then mark it as checked (d) to go on."];
      return byId("facts").replaceChildren(...(scan ? advice.map(text => paragraph(text)) : []));
    }
    const sizes = unit === "ml" ? [`${amount(finding.volume)} ml`] : [];
    if (unit !== "ml" || finding.voxels <= MAX_VOXELS_NAMED) sizes.push(counted(finding.voxels, "voxel"));
    const place = finding.kind === "lesion" ? "In the mask" : "Not in the mask";
    const lines = [
      paragraph(`${place} · ${sizes.join(", ")}${scene ? this.slices(scene, finding) : ""}`),
      paragraph(`Real: ${percent(finding.real)} (${ESTIMATES[finding.estimate]})`),
      ...this.measureParagraphs(finding),
    ];
    if (scene) {
      const voxel = scene.geometry.voxelOf(required(focus));
      const position = scene.geometry.positionOf(voxel);
      const millimetres = position ? ` · RAS ${position.map(value => fixed(value, 0)).join(", ")} mm` : "";
      const cursor = element("code", { id: "cursor", title: "x y z from 1, as in ITK-SNAP" }, voxel.join(" "));
      lines.push(element("p", { className: "soft" }, "Voxel ", cursor, millimetres));
    }
    byId("facts").replaceChildren(...lines);
  }

  /**
   * List a finding's votes and the measures that it has. Each measure gives its definition under the pointer.
   * @param {Finding} finding
   */
  measureParagraphs(finding) {
    /** @type {(Node | string)[]} */
    const items = finding.votes === null ? [] : [`${finding.votes} of ${finding.scan.members} members find it`];
    for (const measure of this.page.data.measures) {
      const value = finding.measure(measure.name);
      if (value !== null) items.push(element("span", { title: measure.definition }, measureText(measure, value)));
    }
    return Array.from({ length: this.measureLines }, (_, line) => {
      const ofLine = items.slice(line * MEASURES_PER_LINE, (line + 1) * MEASURES_PER_LINE);
      return paragraph(...ofLine.flatMap((item, index) => (index ? [" · ", item] : [item])));
    });
  }

  /**
   * Name the acquired slices that a finding lies in, so that the reader knows to step through them.
   * @param {Scene} scene
   * @param {Finding} finding
   */
  slices(scene, finding) {
    const { geometry } = scene;
    const axis = geometry.acquiredAxis;
    if (geometry.shape[axis] === 1) return "";
    const numbers = Object.values(scene.boxOf(finding)).map(corner => geometry.sliceNumber(axis, corner[axis]));
    const first = Math.min(...numbers);
    const last = Math.max(...numbers);
    return first === last ? ` · slice ${first}` : ` · slices ${first}–${last}`;
  }

  /** @param {Finding[]} undecided */
  renderProgress(undecided) {
    const { worklist } = this.page;
    const { scan, rankBy, errorUnit } = worklist;
    const { share, left, total } = this.progress;
    if (!scan || !total) return fillProgress(byId("case-progress"), 0, "", "");
    const lesions = scan.findings.filter(finding => finding.kind === "lesion");
    const size = rankBy === "count" ? lesions.length : sum(lesions, lesion => lesion.volume);
    const start = Math.max(positionIn(undecided, worklist.finding), 0);
    const next = undecided.slice(start, start + NEXT_FEW);
    const nextShare = sum(next, finding => finding.expectedError(rankBy)) / total;
    const remainder =
      `Left: ${amount(left)} ${errorUnit}` + (size ? `, which is ${percent(left / size)} of the mask. ` : ". ");
    const outlook =
      next.length > 1 ? `The next ${next.length} decisions would bring you to ${percent(share + nextShare)}.` : "";
    fillProgress(
      byId("case-progress"),
      share,
      `This case: ${percent(share)} of the expected error dealt with`,
      remainder + outlook,
    );
  }
}
