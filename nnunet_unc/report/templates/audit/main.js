// The audit page: the ranked labels beside the review page's viewer. Takes from the scripts that page.html lists.
"use strict";

/** @param {Target} row */
const findingOf = row => row.label.finding.replaceAll("_", " ");

/** @type {Column<Target>[]} */
const COLUMNS = [
  { title: "Case", valueOf: row => row.scan.name, textOf: row => row.scan.name },
  { title: "Label", valueOf: row => row.label.name, textOf: row => row.label.name },
  {
    title: "Suspicion",
    hint: "From 1.5 a label is suspect. It depends on the other cases, and is no probability.",
    valueOf: row => row.label.suspicion,
    textOf: row => fixed(row.label.suspicion, 2),
    descending: true,
  },
  { title: "Finding", valueOf: findingOf, textOf: findingOf, descending: true },
  {
    title: "Dice",
    hint: "Between the reference and the prediction",
    valueOf: row => row.label.dice,
    textOf: row => fixed(row.label.dice, 2),
  },
];

/**
 * Return a row for each label of a case. Its finding is where the two masks differ, if they do.
 * @param {AuditCase} content
 * @returns {Target[]}
 */
function rowsOf(content) {
  /** @type {Scan} */
  const scan = { ...content, findingsByLabel: new Map() };
  return scan.labels.map(label => {
    const finding = label.numbers.files.length ? { value: 1 } : null;
    scan.findingsByLabel.set(label, finding ? [finding] : []);
    return { scan, label, finding };
  });
}

class Page {
  /** @param {AuditData} data */
  constructor(data) {
    this.ranked = data.cases.flatMap(rowsOf).sort((a, b) => a.label.rank - b.label.rank);
    this.listed = this.ranked;
    /** @type {Target | null} */
    this.selected = null;
    this.viewer = new Viewer(data, {
      outlineOf: () => null,
      selectedOutline: null,
      pointsOf: () => [],
      onLoaded: () => this.prefetch(),
      onDrawn: () => this.controls.render(),
      onError: () => {},
    });
    this.controls = new ViewerControls(this.viewer, {
      legend: ["reference", "prediction", "other labels"],
      onPick: () => {},
      onPoint: () => {},
    });
    /** @type {Table<Target>} */
    this.table = new Table(byId("rows"), COLUMNS, {
      onSort: () => this.list(),
      onChoose: row => this.select(row),
      classOf: row => (row.label.reason ? "" : "soft"),
    });
  }

  start() {
    bindCommands([
      { button: "previous", keys: ["ArrowUp", "k", "p"], run: () => this.step(-1) },
      { button: "next", keys: ["ArrowDown", "j", "n"], run: () => this.step(1) },
      ...this.controls.commands(),
    ]);
    byId("search").oninput = () => this.list();
    this.list();
  }

  /** List the rows that match the search, in the table's order, and select the first. */
  list() {
    const search = byId("search").value.trim().toLowerCase();
    this.listed = this.ranked.filter(row =>
      [row.scan.name, row.label.name, row.label.finding, findingOf(row)].some(text =>
        text.toLowerCase().includes(search),
      ),
    );
    const { order } = this.table;
    if (order) {
      const sign = order.descending ? -1 : 1;
      this.listed.sort((a, b) => {
        const [first, second] = [a, b].map(row => required(order.valueOf(row)));
        return sign * (Number(first > second) - Number(first < second));
      });
    }
    this.select(this.listed[0] ?? null);
  }

  /** @param {number} steps */
  step(steps) {
    const row = this.listed[positionIn(this.listed, this.selected) + steps];
    if (row) this.select(row);
  }

  prefetch() {
    const next = this.listed[positionIn(this.listed, this.selected) + 1];
    if (next) this.viewer.prefetch(next);
  }

  /** @param {Target | null} row */
  select(row) {
    this.selected = row;
    this.table.render(this.listed, row);
    this.viewer.show(row);
    byId("heading").textContent = row ? `${row.scan.name}, ${row.label.name}` : "Nothing matches";
    byId("finding").textContent = row?.label.finding ? `${findingOf(row)}:` : "";
    byId("reason").textContent = row ? row.label.reason || "It is not suspect, but may still be wrong." : "";
    byId("sizes").textContent = row
      ? `The reference has ${counted(row.label.reference_voxels, "voxel")}, ` +
        `and the prediction ${row.label.predicted_voxels.toLocaleString("en")}.`
      : "";
    byId("problem").textContent = row?.scan.problem ?? "";
  }
}

window.page = new Page(JSON.parse(byId("data").textContent));
window.page.start();
