// What the reader has said, its history for undoing, and the browser's copy of it. Takes from cohort.js.
"use strict";

/**
 * The fields of a row besides its subject, as they are when nothing has been said.
 * @type {Fields}
 */
const BLANK = { decision: "", note: "", reader: "", inGroup: false };

/**
 * @param {Row} row
 * @returns {row is MissedRow}
 */
const isMissed = row => row.kind === "missed";

/**
 * Write rows so that a case's name and check code appear once: browsers keep only a few megabytes.
 * @param {Iterable<Row>} rows
 */
function packRows(rows) {
  /** @type {Map<string, StoredGroup>} */
  const groups = new Map();
  for (const row of rows) {
    const key = `${row.check} ${row.kind} ${row.label}`;
    const group = groups.get(key) ?? [row.case, row.label, row.kind, row.check, []];
    groups.set(key, group);
    const [, , , , storedRows] = group;
    storedRows.push([row.voxel ?? row.number, row.decision, row.note, row.reader, Number(row.inGroup)]);
  }
  return [...groups.values()];
}

/**
 * @param {StoredGroup[]} groups
 * @returns {Row[]}
 */
function unpackRows(groups) {
  return groups.flatMap(([name, label, kind, check, rows]) =>
    rows.map(([which, decision, note, reader, inGroup]) => ({
      case: name,
      label,
      kind,
      check,
      decision,
      note,
      reader,
      inGroup: Boolean(inGroup),
      ...(Array.isArray(which) ? { number: 0, voxel: which } : { number: which }),
    })),
  );
}

/**
 * The browser's storage for the page at this address. Chromium gives all files on disk one storage, so the address is
 * in the keys: a copy of the folder starts empty. `works` turns false if the storage is blocked or full.
 */
class PageStorage {
  constructor() {
    this.prefix = `nnunet-unc review ${location.host}${location.pathname} `;
    this.works = true;
  }

  /**
   * Return the text under a name, or null.
   * @param {string} name
   */
  read(name) {
    try {
      return localStorage.getItem(this.prefix + name);
    } catch {
      this.works = false;
      return null;
    }
  }

  /**
   * Store a text, and say whether that worked.
   * @param {string} name
   * @param {string} text
   */
  write(name, text) {
    try {
      localStorage.setItem(this.prefix + name, text);
      return true;
    } catch {
      return false;
    }
  }
}

/**
 * The rows of decisions.csv. Those of each result that was ever shown at this address stay in the browser until the
 * reader discards them.
 */
class Decisions {
  /**
   * @param {PageStorage} storage
   * @param {string} result
   * @param {Cohort} cohort
   */
  constructor(storage, result, cohort) {
    this.storage = storage;
    this.result = result;
    this.cohort = cohort;
    /** @type {Map<string, Row>} */
    this.rows = new Map();
    /** @type {StoredResults} */
    this.otherResults = {};
    this.unsaved = false;
    /** @type {Step[]} */
    this.done = [];
    /** @type {Step[]} */
    this.undone = [];
    /** @type {string | null} */
    this.storedText = null;
    this.refresh();
  }

  /** Take over what another tab has stored since, and say whether there was anything. */
  refresh() {
    const text = this.storage.read("decisions");
    if (text === null || text === this.storedText) return false;
    /** @type {StoredResults} */
    const results = JSON.parse(text).results;
    const { [this.result]: work, ...otherResults } = results;
    const rows = unpackRows(work?.rows ?? []).map(row => ({ ...row, check: this.cohort.currentCheck(row.check) }));
    this.rows = new Map(rows.map(row => [subjectId(row), row]));
    this.unsaved = work?.unsaved ?? false;
    this.otherResults = otherResults;
    this.storedText = text;
    return true;
  }

  store() {
    const work = { rows: packRows(this.rows.values()), unsaved: this.unsaved };
    const text = JSON.stringify({ format: 1, results: { ...this.otherResults, [this.result]: work } });
    this.storage.works = this.storage.write("decisions", text);
    if (this.storage.works) this.storedText = text;
  }

  /**
   * Return what was said about a finding or a case.
   * @param {Pick<Finding | Scan, "id"> | null} findingOrScan
   * @returns {Fields}
   */
  on(findingOrScan) {
    return (findingOrScan && this.rows.get(findingOrScan.id)) ?? BLANK;
  }

  /** @param {Scan} scan */
  pointsOf(scan) {
    return [...this.rows.values()].filter(isMissed).filter(row => row.check === scan.check);
  }

  /**
   * Make changes that cannot be undone, and return the changes that would take them back.
   * @param {Change[]} changes
   */
  change(changes) {
    this.refresh();
    const reverse = changes.map(change => this.changeRow(change)).reverse();
    this.unsaved = true;
    this.store();
    return reverse;
  }

  /**
   * @param {Change} change
   * @returns {Change}
   */
  changeRow({ subject, fields }) {
    const id = subjectId(subject);
    const before = this.rows.get(id);
    const row = { ...BLANK, ...subject, ...before, ...fields };
    const saysSomething = row.kind === "missed" ? fields !== null : row.decision || row.note;
    if (saysSomething) this.rows.set(id, row);
    else this.rows.delete(id);
    if (row.kind === "missed") return { subject, fields: before ?? null };
    const earlier = Object.entries(before ?? BLANK).filter(([name]) => name in required(fields));
    return { subject, fields: Object.fromEntries(earlier) };
  }

  /**
   * Make changes as one step of the history. `title` names the step, and `place` is where undoing it leads.
   * @param {string} title
   * @param {Step["place"]} place
   * @param {Change[]} changes
   */
  record(title, place, changes) {
    this.done.push({ title, place, changes: this.change(changes) });
    this.undone = [];
  }

  /** Take the last step back, and return it if there was one. */
  undo() {
    return this.replay(this.done, this.undone);
  }

  redo() {
    return this.replay(this.undone, this.done);
  }

  /**
   * @param {Step[]} from
   * @param {Step[]} to
   */
  replay(from, to) {
    const step = from.pop();
    if (step) to.push({ ...step, changes: this.change(step.changes) });
    return step;
  }

  markSaved() {
    this.unsaved = false;
    this.store();
  }

  /** List the rows that are not about this page: those of other results, of other scans, and of masks that changed. */
  strays() {
    const ofOtherResults = Object.values(this.otherResults).flatMap(work => unpackRows(work.rows));
    return [...ofOtherResults, ...[...this.rows.values()].filter(row => !this.cohort.scanOf(row))];
  }

  forgetStrays() {
    this.refresh();
    this.rows = new Map([...this.rows].filter(([, row]) => this.cohort.scanOf(row)));
    this.otherResults = {};
    this.store();
  }
}
