// Which cases and findings are listed, in what order, which is selected, and how far the reader has come.
// Takes from dom.js.
"use strict";

/** Return the rows sorted by {valueOf, descending}, or as they are for null. Rows without a value come last. */
function sortedBy(rows, order) {
  if (!order) return rows;
  const sign = order.descending ? -1 : 1;
  const compare = (a, b) => {
    if (a === b) return 0;
    if (a === null || b === null) return a === null ? 1 : -1;
    return a > b ? sign : -sign;
  };
  return rows
    .map(row => [order.valueOf(row), row])
    .sort(([a], [b]) => compare(a, b))
    .map(([, row]) => row);
}

/** The reader's place in the cohort. `scan` is null if no case is listed, and `finding` if none is selected. */
class Worklist {
  constructor(cohort, decisions) {
    Object.assign(this, { cohort, decisions, scan: null, finding: null });
    Object.assign(this, { rankBy: "volume", caseOrder: null, findingOrder: null });
    this.filter = { search: "", kind: "", label: "", onlyUndecided: false, voxels: [0, Infinity], real: [0, 100] };
  }

  isUndecided(findingOrScan) {
    return !this.decisions.on(findingOrScan).decision;
  }

  scans() {
    const wanted = this.filter.search.trim().toLowerCase();
    return sortedBy(
      this.cohort.scans.filter(scan => scan.name.toLowerCase().includes(wanted)),
      this.caseOrder,
    );
  }

  passesFilter(finding) {
    const { kind, label, onlyUndecided, voxels, real } = this.filter;
    const within = (value, [low, high]) => low <= value && value <= high;
    return (
      (!kind || finding.kind === kind) &&
      (!label || finding.label.name === label) &&
      within(finding.voxels, voxels) &&
      within(Math.round(100 * finding.real), real) &&
      (!onlyUndecided || this.isUndecided(finding))
    );
  }

  findings(scan = this.scan) {
    return sortedBy(scan?.ranked(this.rankBy).filter(finding => this.passesFilter(finding)) ?? [], this.findingOrder);
  }

  undecidedFindings(scan = this.scan) {
    return this.findings(scan).filter(finding => this.isUndecided(finding));
  }

  select(scan, finding) {
    Object.assign(this, { scan: scan ?? null, finding: finding ?? null });
  }

  /** Go to a case's first undecided finding. If it has none, none is selected, so that no key overwrites a decision. */
  open(scan) {
    this.select(scan, scan && this.undecidedFindings(scan)[0]);
  }

  /** Start at the top of the list, after its filter or its order has changed. */
  restart() {
    const scans = this.scans();
    this.open(scans.includes(this.scan) ? this.scan : scans[0]);
  }

  /** Return the listed cases after this one (direction 1) or before it (-1), the nearest first. */
  scansBeyond(direction) {
    const scans = direction > 0 ? this.scans() : this.scans().toReversed();
    return scans.slice(scans.indexOf(this.scan) + 1);
  }

  stepCase(direction) {
    const [neighbour] = this.scansBeyond(direction);
    if (neighbour) this.open(neighbour);
  }

  /** Go to the next or the previous listed finding, whether or not it is decided, and on into other cases. */
  stepFinding(direction) {
    const inDirection = scan => (direction > 0 ? this.findings(scan) : this.findings(scan).toReversed());
    const here = inDirection(this.scan);
    const neighbour = here[here.indexOf(this.finding) + 1];
    const scan = neighbour ? this.scan : this.scansBeyond(direction).find(other => this.findings(other).length);
    if (scan) this.select(scan, neighbour ?? inDirection(scan)[0]);
  }

  /**
   * Return the undecided finding that follows the selected one, or else one that was skipped. It is asked for before
   * a decision, which may move the selected finding within the list. The last one leaves the reader in her case.
   */
  nextUndecided() {
    const findings = this.findings();
    const at = findings.indexOf(this.finding);
    return [...findings.slice(at + 1), ...findings.slice(0, Math.max(at, 0))].find(finding =>
      this.isUndecided(finding),
    );
  }

  /** Return the next listed case that is neither checked nor unusable, or else one that was skipped. */
  nextOpenCase() {
    return [...this.scansBeyond(1), ...this.scansBeyond(-1).toReversed()].find(scan => this.isUndecided(scan));
  }

  /** Return the `total` expected error of some cases, what is `left` of it, and the `share` that is dealt with. */
  progress(scans) {
    let total = 0;
    let left = 0;
    for (const finding of scans.flatMap(scan => scan.findings)) {
      total += finding.expectedError(this.rankBy);
      if (this.isUndecided(finding)) left += finding.expectedError(this.rankBy);
    }
    return { total, left, share: total ? 1 - left / total : 1 };
  }

  /** The unit of an expected error. */
  get errorUnit() {
    return this.rankBy === "count" ? "lesions" : this.cohort.unit;
  }

  /** Where the reader is, as JSON data for `resume`. */
  get place() {
    return { scan: this.scan?.name, finding: this.finding?.id };
  }

  resume(place) {
    const scan = this.cohort.scanByName.get(place.scan);
    const finding = this.cohort.findingById.get(place.finding);
    if (finding) this.select(finding.scan, finding);
    else this.open(scan ?? this.scans()[0]);
  }
}
