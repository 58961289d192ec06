// Which button and which key gives which command. Takes from dom.js.
"use strict";

/** @param {Command[]} commands */
function bindCommands(commands) {
  const byKey = new Map(commands.flatMap(command => (command.keys ?? []).map(key => [key, command])));
  for (const { run, button, once } of commands) {
    if (!button) continue;
    byId(button).onclick = event => {
      if (!(once && event.detail > 1)) run();
    };
  }

  addEventListener("keydown", event => {
    if (event.repeat && event.key === "Enter") event.preventDefault(); // it would click the focused button each time
    if (event.altKey || event.isComposing || document.querySelector("dialog[open]")) return;
    const name = keyName(event);
    if (isTextField(event.target) && name !== "Ctrl+s") {
      if (name === "Enter" || name === "Escape") {
        event.preventDefault(); // Escape would also empty a search field
        event.target.blur();
      }
      return;
    }
    const command = byKey.get(name);
    const isChoosing = event.target instanceof HTMLSelectElement && name.startsWith("Arrow");
    if (!command || isChoosing) return;
    event.preventDefault();
    if (!(command.once && event.repeat)) command.run();
  });

  // A control that kept the focus would take the keys that are meant for the page, or be pressed again by Space.
  addEventListener("change", ({ target }) => {
    if (target instanceof HTMLSelectElement) target.blur();
  });
  addEventListener("click", ({ target, detail }) => {
    if (detail && target instanceof Element) target.closest("button")?.blur();
  });
}

/**
 * @param {EventTarget | null} node
 * @returns {node is HTMLInputElement & { type: "text" | "search" | "number" }}
 */
const isTextField = node => node instanceof HTMLInputElement && ["text", "search", "number"].includes(node.type);

/** @param {KeyboardEvent} event */
function keyName({ key, ctrlKey, metaKey, shiftKey }) {
  const name = key.length === 1 ? key.toLowerCase() : key;
  if (!ctrlKey && !metaKey) return name;
  return shiftKey ? `Ctrl+Shift+${name}` : `Ctrl+${name}`;
}
