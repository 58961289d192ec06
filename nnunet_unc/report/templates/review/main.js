// Joins the parts of the page, and starts it. Takes from all the others.
"use strict";

const REBUILD_CHECK_MILLISECONDS = 2000;
const FILTER_CONTROLS = /** @type {const} */ ([
  "search",
  "kind",
  "label",
  "only-undecided",
  "min-voxels",
  "max-voxels",
  "min-real",
  "max-real",
]);

/** Holds the parts. Whatever changes the decisions or the selection does so within `update`, which then redraws. */
class Page {
  /** @param {ReviewData} data */
  constructor(data) {
    this.data = data;
    this.cohort = new Cohort(data);
    this.storage = new PageStorage();
    this.decisions = new Decisions(this.storage, data.result, this.cohort);
    this.worklist = new Worklist(this.cohort, this.decisions);
    this.actions = new Actions(this);
    this.transfer = new Transfer(this);
    this.viewer = new Viewer(data, {
      outlineOf: finding => this.outlineOf(finding),
      pointsOf: scan => this.decisions.pointsOf(scan),
      onLoaded: () => this.onLoaded(),
      onDrawn: () => this.controls.render(),
      onError: () => this.checkBuild(),
    });
    this.controls = new ViewerControls(this.viewer, {
      onPick: finding => this.update(() => this.worklist.select(finding.scan, finding)),
      onPoint: point => this.actions.addPoint(point),
    });
    this.casePane = new CasePane(this);
    this.findingPane = new FindingPane(this);
  }

  start() {
    bindCommands(this.commands());
    for (const id of FILTER_CONTROLS) {
      byId(id).oninput = () =>
        this.update(() => {
          this.readFilter();
          this.worklist.restart();
        });
    }
    byId("rank-by").oninput = () => {
      this.worklist.rankBy = byId("rank-by").value === "count" ? "count" : "volume";
      this.findingPane.table.setOrder(null);
    };
    byId("reader").oninput = () => this.storePlace();
    byId("rebuilt").oncancel = event => event.preventDefault();
    addEventListener("storage", () => {
      if (this.decisions.refresh()) this.render();
    });
    addEventListener("beforeunload", event => {
      const isSafeReload = byId("rebuilt").open && this.storage.works;
      if (this.decisions.unsaved && !isSafeReload) event.preventDefault();
    });
    setInterval(() => this.checkBuild(), REBUILD_CHECK_MILLISECONDS);
    this.resume();
    this.render();
  }

  /** @returns {Command[]} */
  commands() {
    const { actions, transfer, controls, worklist, decisions } = this;
    /** @param {() => void} step */
    const move = step => () => this.update(step);
    return [
      { button: "accept", keys: ["a"], once: true, run: () => actions.decide("accept") },
      { button: "reject", keys: ["r"], once: true, run: () => actions.decide("reject") },
      { button: "undo", keys: ["u", "Ctrl+z"], once: true, run: () => actions.retrace("undo") },
      { keys: ["Ctrl+y", "Ctrl+Shift+z"], once: true, run: () => actions.retrace("redo") },
      { button: "clear", keys: ["Delete", "Backspace"], once: true, run: () => actions.leaveUndecided() },
      { button: "decide-group", once: true, run: () => actions.decideGroup() },
      { button: "checked", keys: ["d"], once: true, run: () => actions.markCase("checked") },
      { button: "unusable", keys: ["x"], once: true, run: () => actions.markCase("unusable") },
      { button: "missed", keys: ["m"], once: true, run: () => controls.setPlacing(!controls.isPlacing) },
      { keys: ["Escape"], run: () => controls.setPlacing(false) },

      { button: "previous", keys: ["ArrowUp", "k", "p"], run: move(() => worklist.stepFinding(-1)) },
      { button: "next", keys: ["ArrowDown", "j", "n"], run: move(() => worklist.stepFinding(1)) },
      { keys: ["ArrowLeft"], run: move(() => worklist.stepCase(-1)) },
      { keys: ["ArrowRight"], run: move(() => worklist.stepCase(1)) },

      ...controls.commands(),

      { button: "save", keys: ["Ctrl+s"], once: true, run: () => transfer.save() },
      { button: "save-before-reload", once: true, run: () => transfer.save() },
      { button: "load", once: true, run: () => byId("file").click() },
      { button: "save-strays", once: true, run: () => transfer.saveStrays() },
      { button: "forget-strays", run: () => this.update(() => decisions.forgetStrays()) },
      { button: "reload", run: () => location.reload() },
      { button: "show-help", keys: ["?"], run: () => byId("help").showModal() },
    ];
  }

  get reader() {
    return byId("reader").value.trim();
  }

  readFilter() {
    /** @type {(id: InputId, none: number) => number} */
    const limit = (id, none) => (byId(id).value === "" ? none : byId(id).valueAsNumber);
    this.worklist.filter = {
      search: byId("search").value,
      kind: byId("kind").value,
      label: byId("label").value,
      onlyUndecided: byId("only-undecided").checked,
      voxels: [limit("min-voxels", 0), limit("max-voxels", Infinity)],
      real: [limit("min-real", 0), limit("max-real", 100)],
    };
  }

  /** Return to where the reader stopped. Her filters are gone, so that none hides findings without her knowing. */
  resume() {
    /** @type {StoredPlace} */
    const place = JSON.parse(this.storage.read(`place ${this.data.result}`) ?? "{}");
    byId("reader").value = place.reader ?? "";
    byId("rank-by").value = this.worklist.rankBy = place.rankBy ?? "volume";
    this.worklist.resume(place);
  }

  storePlace() {
    const { place, rankBy } = this.worklist;
    this.storage.write(`place ${this.data.result}`, JSON.stringify({ ...place, rankBy, reader: this.reader }));
  }

  /** @param {() => void} change */
  update(change) {
    change();
    this.storePlace();
    this.render();
  }

  render() {
    const { scan, finding } = this.worklist;
    if (this.controls.isPlacing) this.controls.setPlacing(false);
    this.viewer.show(scan && this.targetOf(scan, finding));
    this.casePane.render();
    this.findingPane.render();
    this.renderStatus();
  }

  /**
   * Without a finding, the label that is shown is the one in the filter, or else the first.
   * @param {Scan} scan
   * @param {Finding | null} finding
   * @returns {Target}
   */
  targetOf(scan, finding) {
    const filtered = scan.labels.find(({ name }) => name === this.worklist.filter.label);
    return { scan, finding, label: finding?.label ?? filtered ?? scan.labels[0] };
  }

  renderStatus() {
    const { unsaved } = this.decisions;
    const rows = this.transfer.rows();
    const strays = this.decisions.strays();
    const decided = rows.filter(row => row.decision && isFindingKind(row.kind)).length;
    const saved = rows.length ? ", saved" : "";
    byId("tally").textContent = `${decided} decided${unsaved ? ", not yet saved" : saved}`;
    byId("tally").classList.toggle("unsaved", unsaved);
    byId("no-storage").hidden = this.storage.works;
    byId("strays").hidden = !strays.length;
    byTag(byId("strays"), "span").textContent =
      `The browser also holds ${counted(strays.length, "earlier decision")} ` +
      "on another result, or on scans or masks that this page no longer shows.";
  }

  /**
   * @param {Finding} finding
   * @returns {OutlineName}
   */
  outlineOf(finding) {
    const { decision } = this.decisions.on(finding);
    if (decision === "reject") return "rejected";
    return finding.kind === "lesion" || decision === "accept" ? "in mask" : "candidate";
  }

  onLoaded() {
    this.findingPane.renderFacts();
    const next = this.worklist.nextOpenCase();
    if (next) this.viewer.prefetch(this.targetOf(next, this.worklist.undecidedFindings(next)[0] ?? null));
  }

  async checkBuild() {
    if ((await wasRebuilt(this.data.build)) && !byId("rebuilt").open) byId("rebuilt").showModal();
  }
}

window.page = new Page(JSON.parse(byId("data").textContent));
window.page.start();
