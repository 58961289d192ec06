// Elements, numbers as text, and questions to the reader.
"use strict";

/**
 * Return a value that cannot be missing at this point.
 * @template T
 * @param {T} value
 */
function required(value) {
  if (value === null || value === undefined) throw new TypeError("A required value is missing.");
  return value;
}

/**
 * @template {keyof ElementsById} Id
 * @param {Id} id
 */
const byId = id => /** @type {ElementsById[Id]} */ (required(document.getElementById(id)));

/**
 * Return the first element with this tag within a node.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Element} node
 * @param {Tag} tag
 */
const byTag = (node, tag) => required(node.querySelector(tag));

/** @param {HTMLCanvasElement} canvas */
const contextOf = canvas => required(canvas.getContext("2d"));

/** @param {unknown} error */
const messageOf = error => (error instanceof Error ? error.message : String(error));

/**
 * Make an element. Children that are strings become text, never markup.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/**
 * Give a select these [value, text] options and this value. Options that are there already are left alone.
 * @param {HTMLSelectElement} select
 * @param {[string | number, string][]} options
 * @param {string | number} value
 */
function fillSelect(select, options, value) {
  const wanted = JSON.stringify(options);
  if (select.dataset.options !== wanted) {
    select.replaceChildren(
      ...options.map(([optionValue, text]) => element("option", { value: String(optionValue) }, text)),
    );
    select.dataset.options = wanted;
  }
  select.value = String(value);
}

/**
 * Set an input's value, unless the reader is typing in it.
 * @param {HTMLInputElement} input
 * @param {string | number} value
 */
function fillInput(input, value) {
  if (document.activeElement !== input) input.value = String(value);
}

/**
 * Show a progress bar with a line above and a line below.
 * @param {HTMLElement} node
 * @param {number} share
 * @param {string} above
 * @param {string} below
 */
function fillProgress(node, share, above, below) {
  required(node.firstElementChild).textContent = above;
  byTag(node, "progress").value = share;
  required(node.lastElementChild).textContent = below;
}

/**
 * Ask in a dialog, and resolve to the key of the chosen answer, or to "" for Escape. The last answer has the focus.
 * @param {string} title
 * @param {Node[]} content
 * @param {Record<string, string>} answers
 * @returns {Promise<string>}
 */
function ask(title, content, answers) {
  const dialog = byId("question");
  const buttons = Object.entries(answers).map(([value, text]) => element("button", { value }, text));
  byTag(dialog, "h2").textContent = title;
  byTag(dialog, "div").replaceChildren(...content);
  byTag(dialog, "form").replaceChildren(...buttons);
  dialog.returnValue = "";
  dialog.showModal();
  buttons.at(-1)?.focus();
  return new Promise(resolve => {
    dialog.onclose = () => resolve(dialog.returnValue);
  });
}

/** @param {(Node | string)[]} children */
const paragraph = (...children) => element("p", {}, ...children);

/** @type {(value: number, low: number, high: number) => number} */
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** @type {<T>(items: T[], valueOf: (item: T) => number) => number} */
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);

/** @type {(value: number | null, digits: number) => string} */
const fixed = (value, digits) => (value === null ? "" : value.toFixed(digits));

/** @param {number} share */
const percent = share => `${Math.round(100 * share)}%`;

/** @type {(count: number, noun: string) => string} */
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/**
 * Print two significant digits, and all of a large number's.
 * @param {number} value
 */
function amount(value) {
  return value >= 10 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(2)));
}

/**
 * Return the item after `current`, going round from the last to the first.
 * @type {<T>(items: T[], current: T) => T}
 */
const following = (items, current) => items[(items.indexOf(current) + 1) % items.length];

/**
 * Return an item's index, or -1 if it is not listed or null.
 * @type {<T>(items: T[], item: T | null) => number}
 */
const positionIn = (items, item) => (item === null ? -1 : items.indexOf(item));
