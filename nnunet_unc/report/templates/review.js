"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = id => document.getElementById(id);
const KINDS = ["lesion", "candidate"];
const ROWS_AT_ONCE = 600, CANVAS = 480, FILES_KEPT = 6;
const SELECTED = 2, OTHER = 1;

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);  // strings become text, never markup
  return node;
}
const fixed = (value, digits) => value === null ? "" : value.toFixed(digits);

// Decisions. The browser keeps a copy, so that a reload loses nothing.

const storageKey = "nnunet-unc " + data.id;
let decisions = {}, unsaved = false;
const stored = () => JSON.parse(localStorage.getItem(storageKey)) ?? {};
try { decisions = stored(); } catch { /* storage is blocked; leaving the page still warns */ }
addEventListener("storage", event => { if (event.key === storageKey) { decisions = stored(); render(); } });
addEventListener("beforeunload", event => { if (unsaved) event.preventDefault(); });

for (const entry of data.entries) {
  entry.items = KINDS.flatMap(kind => entry.rows[kind].map((row, index) => ({
    kind, number: index + 1, key: `${entry.checks[kind]}-${index + 1}`,
    ...Object.fromEntries(data.columns.map((column, position) => [column, row[position]])),
  })));
}
const decided = entry => entry.items.filter(item => decisions[item.key]).length;

function decide(verdict) {
  const judged = item;
  if (!judged) return;
  if (verdict) step(1, false);
  if (verdict) decisions[judged.key] = verdict; else delete decisions[judged.key];
  unsaved = true;
  try { localStorage.setItem(storageKey, JSON.stringify(decisions)); } catch { /* as above */ }
  render();
}

function save() {
  const rows = [["case", "label", "kind", "number", "decision", "check"]];
  for (const entry of data.entries) {
    for (const { kind, number, key } of entry.items) {
      if (decisions[key]) rows.push([...entry.cells, kind, number, decisions[key], entry.checks[kind]]);
    }
  }
  const text = rows.map(row => row.map(cell => `"${String(cell).replaceAll('"', '""')}"`).join(",") + "\r\n").join("");
  const href = URL.createObjectURL(new Blob(["\ufeff" + text], { type: "text/csv" }));
  element("a", { href, download: "decisions.csv" }).click();
  unsaved = false;
  render();
}

// The two tables. A column is [title, the value to sort by, the text].

const severalLabels = new Set(data.entries.map(entry => entry.label)).size > 1;
const physical = data.entries.every(entry => entry.volume_ml !== null);
const hasLsu = data.entries.some(entry => entry.members > 1);
const caseTable = {
  node: byId("cases"), sort: 1, descending: true,
  columns: [
    ["Case", e => e.case, e => severalLabels ? `${e.case} · ${e.label}` : e.case],
    ["Doubt", e => e.doubt, e => fixed(e.doubt, 2)],
    physical
      ? ["ml", e => e.volume_ml, e => fixed(e.volume_ml, 1) + (e.volume_sd_ml === null ? "" : " ± " + fixed(e.volume_sd_ml, 1))]
      : ["Voxels", e => e.voxels, e => e.voxels],
    ["Decided", e => decided(e) / (e.items.length || 1), e => `${decided(e)}/${e.items.length}`],
  ],
};
if (data.entries[0].triage) {  // first the cases that need review, in the order of the triage
  caseTable.columns[1] = ["Triage", e => -e.triage.rank, e => e.triage.verdict];
}
const itemTable = {
  node: byId("items"), sort: null, descending: true,
  columns: [
    ["Finding", i => i.number + (i.kind === "lesion" ? 0 : 2 ** 32), i => `${i.kind} ${i.number}`],
    ["LSU", i => i.lsu, i => fixed(i.lsu, 2)],
    ["Members", i => i.votes, i => i.votes === null ? "" : `${i.votes}/${entry.members}`],
    ["Voxels", i => i.voxels, i => i.voxels],
    ["ml", i => i.volume_ml, i => fixed(i.volume_ml, 3)],
    ["Probability", i => i.mean_probability, i => fixed(i.mean_probability, 2)],
    ["Entropy", i => i.mean_entropy, i => fixed(i.mean_entropy, 2)],
    ["Decision", i => decisions[i.key] ?? "", i => decisions[i.key] ?? ""],
  ],
};

function sorted(table, rows) {
  if (table.sort === null) {  // the doubtful lesions, then the likely candidates
    const doubt = row => (row.lsu ?? row.mean_entropy) * (row.kind === "lesion" ? -1 : 1);
    return rows.sort((a, b) => KINDS.indexOf(a.kind) - KINDS.indexOf(b.kind) || doubt(a) - doubt(b));
  }
  const value = table.columns[table.sort][1], sign = table.descending ? -1 : 1;
  return rows.map(row => [value(row), row])
    .sort(([a], [b]) => (a === null) - (b === null) || sign * ((a > b) - (a < b))).map(([, row]) => row);
}

function visibleCases() {
  const wanted = byId("search").value.toLowerCase();
  return sorted(caseTable, data.entries.filter(e => `${e.case} ${e.label}`.toLowerCase().includes(wanted)));
}

function visibleItems(of) {
  const kind = byId("kind").value, undecided = byId("undecided").checked;
  const lsu = Number(byId("least-lsu").value), voxels = Number(byId("least-voxels").value);
  return sorted(itemTable, (of?.items ?? []).filter(i =>
    (!kind || i.kind === kind) && (i.lsu ?? 1) >= lsu && i.voxels >= voxels && !(undecided && decisions[i.key])));
}

function fill(table, rows, selected, choose) {
  const headings = table.columns.map(([title], index) => {
    const onclick = () => {
      Object.assign(table, { sort: index, descending: table.sort === index ? !table.descending : index > 0 });
      render();
    };
    const ariaSort = table.sort === index ? (table.descending ? "descending" : "ascending") : "none";
    return element("th", { ariaSort }, element("button", { onclick }, title));
  });
  const first = Math.max(0, Math.min(rows.indexOf(selected) - ROWS_AT_ONCE / 2, rows.length - ROWS_AT_ONCE));
  const lines = rows.slice(first, first + ROWS_AT_ONCE).map(row => element("tr",
    { onclick: () => { choose(row); render(); }, ariaSelected: String(row === selected) },
    ...table.columns.map(([, , text]) => element("td", { title: text(row) }, text(row)))));
  const beyond = rows.length - first - lines.length;
  if (beyond) {
    const onclick = () => { choose(rows[first + ROWS_AT_ONCE]); render(); };
    lines.push(element("tr", { onclick }, element("td", {}, `${beyond} more`)));
  }
  table.node.replaceChildren(element("thead", {}, element("tr", {}, ...headings)), element("tbody", {}, ...lines));
  table.node.querySelector('[aria-selected="true"]')?.scrollIntoView({ block: "nearest" });
}

// Moving

let entry = null, item = null, layer = "image";

function chooseCase(chosen) { entry = chosen; item = null; }

function step(direction, redraw = true) {
  const items = visibleItems(entry), cases = visibleCases();
  const neighbour = items[items.indexOf(item) + direction];
  if (neighbour) item = neighbour;
  for (let at = cases.indexOf(entry) + direction; !neighbour && cases[at]; at += direction) {
    const found = visibleItems(cases[at]).at(direction > 0 ? 0 : -1);
    if (found) { entry = cases[at]; item = found; break; }
  }
  if (redraw) render();
}

function stepCase(direction) {
  const cases = visibleCases(), neighbour = cases[cases.indexOf(entry) + direction];
  if (neighbour) { chooseCase(neighbour); render(); }
}

function chooseLayer(position) {
  const name = ["image", ...(entry?.layers ?? []).map(([kind]) => kind)][position];
  if (name) { layer = name; render(); }
}

// Pictures. Each file is a script that calls pictures(), and is loaded when first needed.

const files = new Map(), waiting = new Map();
window.pictures = (name, content) => waiting.get(name)?.(content);

function load(name) {
  if (!files.has(name)) {
    files.set(name, new Promise((resolve, reject) => {
      waiting.set(name, resolve);
      const script = element("script", { src: `pictures/${name}.js` });
      script.onload = () => { script.remove(); waiting.delete(name); };
      script.onerror = () => { script.remove(); files.delete(name); reject(new Error(`pictures/${name}.js is missing`)); };
      document.head.append(script);
    }));
    if (files.size > FILES_KEPT) files.delete(files.keys().next().value);
  }
  return files.get(name);
}

async function unpack(text) {
  const packed = new Blob([Uint8Array.from(atob(text), letter => letter.charCodeAt(0))]);
  return new Uint8Array(await new Response(packed.stream().pipeThrough(new DecompressionStream("deflate"))).arrayBuffer());
}

function draw(plane, grey, overlay, colours) {
  const [rows, columns] = plane.shape, pixels = new ImageData(columns, rows);
  for (let at = 0; at < rows * columns; at++) {
    const cover = overlay ? Math.min(overlay[at] / 10, 1) * 0.9 : 0;  // values near 0 leave the image visible
    for (let c = 0; c < 3; c++) pixels.data[4 * at + c] = grey[at] * (1 - cover) + (cover && cover * colours[overlay[at]][c]);
    pixels.data[4 * at + 3] = 255;
  }
  const source = element("canvas", { width: columns, height: rows });
  source.getContext("2d").putImageData(pixels, 0, 0);
  const scale = CANVAS / Math.max(rows * plane.pixel[0], columns * plane.pixel[1]);
  const height = plane.pixel[0] * scale, width = plane.pixel[1] * scale;
  const top = (CANVAS - rows * height) / 2, left = (CANVAS - columns * width) / 2;
  const canvas = element("canvas", { width: CANVAS, height: CANVAS }), context = canvas.getContext("2d");
  context.imageSmoothingEnabled = false;
  context.drawImage(source, left, top, columns * width, rows * height);
  Object.assign(context, { font: "bold 28px sans-serif", textAlign: "center", fillStyle: "#fff", lineWidth: 4 });
  plane.sides.forEach((side, right) => {
    context.strokeText(side, right ? CANVAS - 18 : 18, CANVAS / 2 + 10);
    context.fillText(side, right ? CANVAS - 18 : 18, CANVAS / 2 + 10);
  });
  return { canvas, context, point: (row, column) => [left + column * width, top + row * height] };
}

function trace({ context, point }, [rows, columns], outline, value, colour, lineWidth) {
  const inside = (row, column) => row >= 0 && column >= 0 && row < rows && column < columns && outline[row * columns + column] === value;
  context.beginPath();
  for (let row = 0; row <= rows; row++) {
    for (let column = 0; column <= columns; column++) {
      for (const [down, right] of [[0, 1], [1, 0]]) {
        if (inside(row, column) === inside(row - right, column - down)) continue;
        context.moveTo(...point(row, column));
        context.lineTo(...point(row + down, column + right));
      }
    }
  }
  Object.assign(context, { strokeStyle: colour, lineWidth, lineCap: "square" }).stroke();
}

async function figuresOf(shownEntry, shown) {
  const index = shown.number - 1, overlay = shownEntry.layers.findIndex(([kind]) => kind === layer);
  const file = await load(`${shownEntry.pictures}-${shown.kind}-${Math.floor(index / data.itemsPerFile)}`);
  const figures = [], figure = (canvas, caption) => element("figure", {}, canvas, element("figcaption", {}, caption));
  let overview;
  for (const plane of file.items[index % data.itemsPerFile]) {
    const bytes = await unpack(plane.bytes), size = plane.shape[0] * plane.shape[1];
    const part = position => bytes.subarray(position * size, (position + 1) * size);
    const drawn = draw(plane, part(1), overlay < 0 ? null : part(2 + overlay), data.colours[layer]);
    if (byId("outline").checked) {
      trace(drawn, plane.shape, part(0), OTHER, "#56b4e9", 1.5);
      trace(drawn, plane.shape, part(0), SELECTED, "#000", 5);
      trace(drawn, plane.shape, part(0), SELECTED, "#ffd23f", 2.5);
    }
    figures.push(figure(drawn.canvas, plane.name));
    const whole = file.overviews[plane.slice];
    if (whole?.name === plane.name) {
      const { canvas, context, point } = draw(whole, await unpack(whole.bytes));
      const [[x0, y0], [x1, y1]] = [0, 1].map(end => point(...[0, 1].map(a => plane.edges[a][end] * whole.shape[a] / whole.edges[a][1])));
      Object.assign(context, { strokeStyle: "#ffd23f", lineWidth: 4 }).strokeRect(x0, y0, x1 - x0, y1 - y0);
      overview = figure(canvas, "where");
    }
  }
  return [...figures, overview];
}

let drawing = 0;
async function showPictures() {
  const turn = ++drawing, planes = byId("planes");
  if (planes.dataset.key !== item?.key) planes.style.visibility = "hidden";  // never one lesion under another's name
  const content = item ? await figuresOf(entry, item).catch(error => [`${error.message}. Keep the pictures folder beside this page.`]) : [];
  if (turn !== drawing) return;
  planes.replaceChildren(...content);
  planes.style.visibility = "visible";
  planes.dataset.key = item?.key ?? "";
}

// The page

function showFacts() {
  byId("heading").textContent = !entry ? "No case matches"
    : `${entry.case} · ${severalLabels ? entry.label + " · " : ""}` + (item ? `${item.kind} ${item.number}` : "nothing to show");
  Object.assign(byId("reasons"), { hidden: !entry?.triage?.reasons, textContent: entry?.triage?.reasons ?? "" });
  byId("facts").replaceChildren(...!item ? [] : [
    item.votes === null ? "" : `${item.votes} of ${entry.members} members find it · LSU ${fixed(item.lsu, 2)} · `,
    "ITK-SNAP cursor (x y z): ", element("code", { id: "cursor" }, `${item.i} ${item.j} ${item.k}`),
    item.x === null ? "" : ` · centroid in RAS: ${[item.x, item.y, item.z].map(value => fixed(value, 1)).join(", ")} mm`,
    decisions[item.key] ? ` · ${decisions[item.key]}ed` : "",
  ]);
}

function showLayers() {
  const layers = [["image", null], ...(entry?.layers ?? [])];
  const [name, top] = layers.find(([kind]) => kind === layer) ?? layers[0];
  layer = name;
  byId("layers").replaceChildren(...layers.map(([kind], position) => element("label", {},
    element("input", { type: "radio", name: "layer", value: kind, checked: kind === layer, onchange: () => chooseLayer(position) }),
    ` ${kind[0].toUpperCase()}${kind.slice(1)} `, element("kbd", {}, position + 1))));
  byId("bar").hidden = top === null;
  if (top === null) return;
  const pixels = new ImageData(Uint8ClampedArray.from(data.colours[layer].flatMap(colour => [...colour, 255])), 256, 1);
  byId("bar").querySelector("canvas").getContext("2d").putImageData(pixels, 0, 0);
  byId("bar").querySelector("span").textContent = Number(top.toFixed(2));
}

function render() {
  const cases = visibleCases();
  if (!cases.includes(entry)) chooseCase(cases[0] ?? null);
  const items = visibleItems(entry);
  if (!items.includes(item)) item = items[0] ?? null;
  fill(caseTable, cases, entry, chooseCase);
  fill(itemTable, items, item, chosen => { item = chosen; });
  byId("shown").textContent = `${items.length} of ${entry?.items.length ?? 0}`;
  byId("tally").textContent = `${Object.keys(decisions).length} decided${unsaved ? ", not yet saved" : ""}`;
  showFacts();
  showLayers();
  showPictures();
}

const actions = { previous: () => step(-1), next: () => step(1), accept: () => decide("accept"), reject: () => decide("reject"), undo: () => decide(null), save };
const keys = {
  ArrowUp: actions.previous, k: actions.previous, p: actions.previous, ArrowDown: actions.next, j: actions.next, n: actions.next,
  ArrowLeft: () => stepCase(-1), ArrowRight: () => stepCase(1), a: actions.accept, r: actions.reject, u: actions.undo,
  1: () => chooseLayer(0), 2: () => chooseLayer(1), 3: () => chooseLayer(2), o: () => byId("outline").click(),
};
for (const [id, action] of Object.entries(actions)) byId(id).onclick = action;
for (const id of ["search", "kind", "undecided", "least-lsu", "least-voxels", "outline"]) byId(id).oninput = render;
byId("kind").onchange = event => event.target.blur();  // or the keys would go on choosing in it
byId("least-lsu").disabled = !hasLsu;
addEventListener("keydown", event => {
  const typing = event.target.matches?.('input[type="search"], input[type="number"], select');
  const action = keys[event.key] ?? keys[event.key.toLowerCase()];
  if (!action || typing || event.ctrlKey || event.metaKey || event.altKey) return;
  event.preventDefault();
  action();
});
render();
