// Elements, numbers as text, and questions to the reader.
"use strict";

const byId = id => document.getElementById(id);

/** Make an element. Children that are strings become text, never markup. */
function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Give a select these [value, text] options and this value. Options that are there already are left alone. */
function fillSelect(select, options, value) {
  const wanted = JSON.stringify(options);
  if (select.dataset.options !== wanted) {
    select.replaceChildren(...options.map(([optionValue, text]) => element("option", { value: optionValue }, text)));
    select.dataset.options = wanted;
  }
  select.value = value;
}

/** Set an input's value, unless the reader is typing in it. */
function fillInput(input, value) {
  if (document.activeElement !== input) input.value = value;
}

/** Show a progress bar with a line above and a line below. */
function fillProgress(node, share, above, below) {
  node.firstElementChild.textContent = above;
  node.querySelector("progress").value = share;
  node.lastElementChild.textContent = below;
}

/** Ask in a dialog, and resolve to the key of the chosen answer, or to "" for Escape. The last answer has the focus. */
function ask(title, content, answers) {
  const dialog = byId("question");
  const buttons = Object.entries(answers).map(([value, text]) => element("button", { value }, text));
  dialog.querySelector("h2").textContent = title;
  dialog.querySelector("div").replaceChildren(...content);
  dialog.querySelector("form").replaceChildren(...buttons);
  dialog.returnValue = "";
  dialog.showModal();
  buttons.at(-1).focus();
  return new Promise(resolve => {
    dialog.onclose = () => resolve(dialog.returnValue);
  });
}

const paragraph = (...children) => element("p", {}, ...children);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const sum = (items, valueOf) => items.reduce((total, item) => total + valueOf(item), 0);
const fixed = (value, digits) => (value === null ? "" : value.toFixed(digits));
const percent = share => `${Math.round(100 * share)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** Print two significant digits, and all of a large number's. */
function amount(value) {
  return value >= 10 ? Math.round(value).toLocaleString("en") : String(Number(value.toPrecision(2)));
}

/** Return the item after `current`, going round from the last to the first. */
const following = (items, current) => items[(items.indexOf(current) + 1) % items.length];
