// decisions.csv as text. results/corrections/decisions.py reads the same formats.
// Takes from dom.js, cohort.js and decisions.js.
"use strict";

const REQUIRED_COLUMNS = /** @type {const} */ (["case", "label", "kind", "number", "decision"]);
const FORMAT_1_COLUMNS = /** @type {const} */ ([...REQUIRED_COLUMNS, "check"]);
const COLUMNS = /** @type {const} */ ([
  ...FORMAT_1_COLUMNS,
  "note",
  "reader",
  "in_group",
  "i",
  "j",
  "k",
  "x",
  "y",
  "z",
  "format",
]);
/** @type {Map<string, Verdict>} */
const FINDING_VERDICTS = new Map([
  ["accept", "accept"],
  ["accepted", "accept"],
  ["reject", "reject"],
  ["rejected", "reject"],
]);
/** @type {Map<string, Verdict>} */
const CASE_VERDICTS = new Map([
  ["checked", "checked"],
  ["unusable", "unusable"],
]);
const FORMULA_START = /^[=+\-@\t\r']/;

/**
 * Put an apostrophe before text that a spreadsheet would run as a formula; `fromText` takes it away again.
 * @param {string} text
 */
const asText = text => (FORMULA_START.test(text) ? `'${text}` : text);

/** @param {string} cell */
const fromText = cell => (asText(cell.slice(1)) === cell ? cell.slice(1) : cell);

/**
 * Return the file's text. `positionOf(row)` gives a missed lesion's RAS position in millimetres, or null.
 * @param {Row[]} rows
 * @param {number} format
 * @param {(row: MissedRow) => number[] | null} positionOf
 */
function writeDecisions(rows, format, positionOf) {
  const lines = rows.map(row => {
    const position = isMissed(row) ? positionOf(row) : null;
    return [
      asText(row.case),
      asText(row.label),
      row.kind,
      row.number || "",
      row.decision,
      row.check,
      asText(row.note.trim()),
      asText(row.reader),
      row.inGroup ? "true" : "",
      ...(row.voxel ?? ["", "", ""]),
      ...(position?.map(value => value.toFixed(2)) ?? ["", "", ""]),
      format,
    ];
  });
  /** @param {string | number} cell */
  const quoted = cell => `"${String(cell).replaceAll('"', '""')}"`;
  return "\ufeff" + [COLUMNS, ...lines].map(cells => cells.map(quoted).join(",") + "\r\n").join("");
}

/**
 * Split CSV text into rows of trimmed cells.
 * @param {string} text
 * @param {string} separator
 */
function splitCsv(text, separator) {
  const cell = new RegExp(` *(?:"((?:[^"]|"")*)" *|([^${separator}\\r\\n]*))([${separator}]|\\r\\n|\\r|\\n|$)`, "gy");
  /** @type {string[][]} */
  const rows = [[]];
  for (const [, inQuotes, bare, end] of text.matchAll(cell)) {
    required(rows.at(-1)).push((bare ?? inQuotes.replaceAll('""', '"')).trim());
    if (end !== separator) rows.push([]);
  }
  return rows;
}

/**
 * Return the rows below the header as {line, cells by heading}, however a spreadsheet has saved the file.
 * @param {string} text
 */
function readTable(text) {
  /** @param {string[]} cells */
  const headings = cells => cells.map(cell => cell.toLowerCase().replace(/[\s_-]+/g, "_"));
  /** @param {string[]} cells */
  const isHeader = cells => REQUIRED_COLUMNS.every(name => headings(cells).includes(name));
  for (const separator of ",;\t|") {
    const rows = splitCsv(text, separator);
    const start = rows.slice(0, 20).findIndex(isHeader);
    if (start < 0) continue;
    const header = headings(rows[start]);
    /** @type {readonly string[]} */
    const ours = header.includes("format") ? COLUMNS : FORMAT_1_COLUMNS; // any other column is the user's own
    /** @type {(cells: string[], name: string) => string} */
    const cellOf = (cells, name) => (ours.includes(name) && cells[header.indexOf(name)]) || "";
    /** @param {string[]} cells */
    const named = cells => /** @type {Cells} */ (Object.fromEntries(COLUMNS.map(name => [name, cellOf(cells, name)])));
    return rows
      .map((cells, index) => ({ line: index + 1, cells: named(cells) }))
      .slice(start + 1)
      .filter(({ cells }) => cells.kind.toLowerCase() !== "kind");
  }
  throw new Error(`It has no header row with ${REQUIRED_COLUMNS.join(", ")}. Choose a CSV file that this page saved.`);
}

/** @param {string} cell */
const wholeNumber = cell => Number(cell.match(/^(\d{1,9})([.,]00?)?$/)?.[1]);

/**
 * Find a row's subject by its check code, which no spreadsheet changes, or by its names if it has no code.
 * @param {Cells} cells
 * @param {string} kind
 * @param {Cohort} cohort
 */
function findSubject(cells, kind, cohort) {
  const scan = cohort.scanByName.get(fromText(cells.case));
  const labelName = cohort.labelNames.find(name => name.toLowerCase() === fromText(cells.label).toLowerCase());
  const check = cohort.currentCheck(cells.check.toLowerCase());
  if (isFindingKind(kind)) {
    const number = wholeNumber(cells.number);
    const label = scan?.labels.find(({ name }) => name === labelName);
    if (!number) throw new Error(`“${cells.number}” is no number of a ${kind}`);
    const findingCheck = check || label?.findings[kind].check;
    return findingCheck ? cohort.findingById.get(numberedId(findingCheck, kind, number))?.subject : undefined;
  }
  const checkedScan = check ? cohort.scanByCheck.get(check) : scan;
  if (kind === "case") return checkedScan?.subject;
  if (kind !== "missed") throw new Error(`“${cells.kind}” is no lesion or candidate`);
  const voxel = [cells.i, cells.j, cells.k].map(wholeNumber);
  if (!voxel.every(Boolean)) throw new Error("a missed lesion needs its voxel in the columns i, j and k");
  return labelName ? checkedScan?.pointSubject(labelName, voxel) : undefined;
}

/**
 * @param {Cells} cells
 * @param {string} kind
 * @returns {Verdict}
 */
function readVerdict(cells, kind) {
  if (!cells.decision || kind === "missed") return "";
  const verdict = (kind === "case" ? CASE_VERDICTS : FINDING_VERDICTS).get(cells.decision.toLowerCase());
  if (!verdict) throw new Error(`“${cells.decision}” is no decision on a ${kind}`);
  return verdict;
}

/**
 * Read a file of any format up to `newestFormat`. Returns its `changes` to this page's subjects, and the case's name
 * for each row that is left out: `ofOtherScans` for those of another scan of that name, and `foreign` for those of
 * other cases or masks. Throws if any row cannot be understood.
 * @param {string} text
 * @param {Cohort} cohort
 * @param {number} newestFormat
 */
function readDecisions(text, cohort, newestFormat) {
  /** @type {Map<string, LoadedChange>} */
  const changes = new Map();
  const ofOtherScans = [];
  const foreign = [];
  for (const { line, cells } of readTable(text)) {
    const kind = cells.kind.toLowerCase();
    const note = fromText(cells.note);
    try {
      if (kind && cells.format && !(wholeNumber(cells.format) <= newestFormat)) {
        throw new Error(`format ${cells.format} needs a page from a later nnunet-unc`);
      }
      if (!cells.decision && !note && kind !== "missed") continue;
      const subject = findSubject(cells, kind, cohort);
      const decision = readVerdict(cells, kind);
      if (!subject) {
        const name = fromText(cells.case);
        if (cohort.isOfAnotherScan(name, cells.check.toLowerCase())) ofOtherScans.push(name);
        else foreign.push(name);
        continue;
      }
      const earlier = changes.get(subjectId(subject))?.fields ?? BLANK;
      if (decision && earlier.decision && decision !== earlier.decision)
        throw new Error("it contradicts an earlier line");
      const fields = {
        decision,
        note,
        reader: fromText(cells.reader),
        inGroup: cells.in_group.toLowerCase() === "true",
      };
      changes.set(subjectId(subject), { subject, fields: mergeFields(earlier, fields) });
    } catch (error) {
      throw new Error(`Line ${line}: ${messageOf(error)}.`, { cause: error });
    }
  }
  return { changes: [...changes.values()], ofOtherScans, foreign };
}

/**
 * Join two rows on one subject. The decision of the first counts if it has one, and both notes are kept.
 * @param {Fields} first
 * @param {Fields} second
 * @returns {Fields}
 */
function mergeFields(first, second) {
  const { decision, reader, inGroup } = first.decision ? first : second;
  let note = `${first.note}; ${second.note}`;
  if (first.note.includes(second.note)) note = first.note;
  else if (second.note.includes(first.note)) note = second.note;
  return { decision, note, reader, inGroup };
}
