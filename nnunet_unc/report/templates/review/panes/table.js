// A list whose rows can be chosen and whose columns can be sorted. Takes from dom.js.
"use strict";

const ROWS_AT_ONCE = 120;

/**
 * A click on a heading sorts by its column, a second reverses that, and a third returns to the ranking.
 * @template T
 */
class Table {
  /**
   * @param {HTMLTableElement} node
   * @param {Column<T>[]} columns
   * @param {TableHost<T>} host
   */
  constructor(node, columns, { onSort, onChoose, classOf }) {
    this.node = node;
    this.columns = columns;
    this.onSort = onSort;
    this.onChoose = onChoose;
    this.classOf = classOf;
    /** @type {Order<T> | null} */
    this.order = null;
    this.first = 0;
    /** @type {T | null} */
    this.selected = null;
    this.headings = columns.map(column =>
      element(
        "th",
        { title: column.hint ?? "" },
        element("button", { onclick: () => this.sortBy(column) }, column.title),
      ),
    );
    node.append(element("thead", {}, element("tr", {}, ...this.headings)), element("tbody"));
  }

  /** @param {Column<T>} column */
  sortBy(column) {
    const { valueOf, descending = false } = column;
    if (this.order?.valueOf !== valueOf) this.setOrder({ valueOf, descending });
    else this.setOrder(this.order.descending === descending ? { valueOf, descending: !descending } : null);
  }

  /** @param {Order<T> | null} order */
  setOrder(order) {
    this.order = order;
    this.columns.forEach(({ valueOf }, index) => {
      const direction = order?.descending ? "descending" : "ascending";
      this.headings[index].ariaSort = order?.valueOf === valueOf ? direction : "none";
    });
    this.onSort(order);
  }

  /**
   * Show the rows around the selected one. Those further away are behind a line that says how many they are.
   * @param {T[]} rows
   * @param {T | null} selected
   */
  render(rows, selected) {
    const hasMoved = selected !== this.selected;
    const at = positionIn(rows, selected);
    if (hasMoved && (at < this.first || at >= this.first + ROWS_AT_ONCE)) this.first = at - ROWS_AT_ONCE / 2;
    this.first = clamp(this.first, 0, Math.max(rows.length - ROWS_AT_ONCE, 0));
    this.selected = selected;
    const end = Math.min(this.first + ROWS_AT_ONCE, rows.length);
    const lines = rows.slice(this.first, end).map(row => this.line(row));
    if (this.first) lines.unshift(this.pageLine(rows, `${this.first} before`, -ROWS_AT_ONCE));
    if (end < rows.length) lines.push(this.pageLine(rows, `${rows.length - end} more`, ROWS_AT_ONCE));
    this.node.tBodies[0].replaceChildren(...lines);
    if (hasMoved) this.node.querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
  }

  /** @param {T} row */
  line(row) {
    const cells = this.columns.map(({ textOf }) => element("td", {}, textOf(row)));
    cells[0].title = cells[0].textContent;
    const state = { className: this.classOf(row), ariaSelected: String(row === this.selected) };
    return element("tr", { ...state, onclick: () => this.onChoose(row) }, ...cells);
  }

  /**
   * @param {T[]} rows
   * @param {string} text
   * @param {number} step
   */
  pageLine(rows, text, step) {
    const onclick = () => {
      this.first += step;
      this.render(rows, this.selected);
      required(this.node.parentElement).scrollTop = step > 0 ? 0 : this.node.offsetHeight;
    };
    return element("tr", { className: "soft", onclick }, element("td", { colSpan: this.columns.length }, `${text}…`));
  }
}
