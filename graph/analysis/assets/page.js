// The page around the picture: tabs, search, the side panel, tables and charts.

const data = JSON.parse(document.getElementById("data").textContent);
const ROWS_AT_ONCE = 300;
const MAX_MATCHES = 40;
const LEAST_SCALE = 0.78; // at which text is still easy to read

function add(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

function button(parent, text, action, title = "") {
  return Object.assign(add(parent, "button", "", text), { onclick: action, title });
}

const header = add(document.body, "header");
add(header, "h1", "", data.title);
for (const [figure, meaning] of data.cards) {
  const card = add(header, "div", "card");
  add(card, "b", "", figure);
  add(card, "span", "", meaning);
}
const nav = add(document.body, "nav");
const main = add(document.body, "main");
const tabs = new Map();
let picture = null;

function addTab(name, fill) {
  const pane = add(main, "section", name === "Graph" ? "graph" : "sheet");
  tabs.set(name, { pane, fill, handle: button(nav, name, () => showTab(name)) });
}

function showTab(name) {
  for (const [other, { pane, handle }] of tabs) {
    pane.hidden = other !== name;
    handle.classList.toggle("current", other === name);
  }
  const tab = tabs.get(name);
  tab.fill?.(tab.pane);
  tab.fill = null;
}

function listFacts(panel, facts) {
  const list = add(panel, "dl");
  for (const [name, text] of facts) {
    add(list, "dt", "", name);
    const item = add(list, "dd");
    item.onclick = () => item.classList.add("whole");
    for (const part of text.split(/(?<=[*/])/)) item.append(part, document.createElement("wbr"));
  }
}

function describe(item) {
  const panel = document.querySelector("aside");
  panel.replaceChildren();
  if (!item) {
    for (const [title, facts] of Object.entries(data.facts)) {
      add(panel, "h3", "", title);
      listFacts(panel, facts);
    }
    return;
  }
  button(add(panel, "h2", "", item.title), "×", () => picture.select(undefined), "Back to the summary");
  const trail = [];
  for (let box = item.parent; box?.parent; box = box.parent) trail.unshift(box);
  const crumbs = add(panel, "p", "trail");
  for (const box of trail) button(crumbs, box.title, () => picture.reveal(box));
  listFacts(panel, item.facts);
}

const findable = data.picture ? [...data.picture.boxes.slice(1), ...data.picture.dissolved] : [];

function show(item) {
  if (!item) return;
  showTab("Graph");
  if (item.kind) return picture.reveal(item);
  picture.select(undefined);
  describe(item);
}

const showKey = (key) => show(key && findable.find((item) => item.key === key));

function fillGraph(pane) {
  const stage = add(pane, "div", "stage");
  add(pane, "aside");
  describe();
  if (!data.picture) {
    add(stage, "p", "missing", "The picture needs Graphviz's layout: pip install 'pygraphviz>=2'");
    return;
  }
  picture = new Picture(data.picture.boxes, stage, describe);
  picture.fit(LEAST_SCALE);
  const tools = add(stage, "div", "tools");
  button(tools, "+", () => picture.zoom(1.3), "Zoom in (Ctrl and the wheel)");
  button(tools, "−", () => picture.zoom(1 / 1.3), "Zoom out");
  button(tools, "Fit", () => picture.fit(), "Show everything");
  button(tools, "Reset", () => (picture.openFirst(), picture.fit(LEAST_SCALE)), "Fold as at first");
  const legend = add(stage, "div", "legend");
  const toned = data.picture.boxes.filter((box) => box.kind === "partition");
  const tones = (toned.length ? toned : data.picture.boxes.filter((box) => box.key)).map((box) => box.tone);
  for (const tone of new Set(tones)) add(legend, "span", tone, tone);
}

function addSearch() {
  const holder = add(nav, "div", "search");
  const field = Object.assign(add(holder, "input"), { type: "search", placeholder: "Find a node or value  ( / )" });
  const list = add(holder, "div", "matches");
  field.oninput = field.onfocus = () => {
    const query = field.value.trim().toLowerCase();
    list.replaceChildren();
    if (!query) return;
    const rank = (item) => {
      const names = [item.key ?? "", item.title].map((name) => name.toLowerCase());
      const gives = ([name, text]) => name === "output" && text.split("\n")[0].toLowerCase().includes(query);
      const found = names.some((name) => name.includes(query)) || item.facts.some(gives);
      return names.includes(query) ? 1 : found ? (item.kind ? 2 : 3) : 0;
    };
    const ranked = findable.map((item) => [rank(item), item]).filter(([order]) => order);
    for (const [, item] of ranked.sort((a, b) => a[0] - b[0]).slice(0, MAX_MATCHES)) {
      const row = button(list, "", () => (list.replaceChildren(), show(item)));
      add(row, "b", "", item.title);
      add(row, "span", "", item.key ?? item.note);
      if (!item.kind) add(row, "i", "", "dissolved");
    }
    add(list, "p", "", `${ranked.length} found`);
  };
  field.onkeydown = (event) => {
    if (event.key === "Enter") list.querySelector("button")?.click();
    if (event.key === "Escape") list.replaceChildren();
  };
  main.addEventListener("pointerdown", () => list.replaceChildren());
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    field.focus();
  });
}

function drawTable(pane, { columns, rows, keys }) {
  const filter = Object.assign(add(pane, "input"), { type: "search", placeholder: "Filter", hidden: rows.length < 20 });
  const table = add(pane, "table");
  const [head, body] = [add(add(table, "thead"), "tr"), add(table, "tbody")];
  const more = button(pane, "", () => ((limit *= 4), fill()));
  const order = rows.map((_, k) => k);
  let limit = ROWS_AT_ONCE;
  let sorted = null;
  function fill() {
    const query = filter.value.toLowerCase();
    const kept = order.filter((k) => rows[k].some((cell) => (cell.text ?? cell).toLowerCase().includes(query)));
    body.replaceChildren();
    for (const k of kept.slice(0, limit)) {
      const row = Object.assign(add(body, "tr", keys[k] ? "linked" : ""), { onclick: () => showKey(keys[k]) });
      for (const cell of rows[k]) {
        const place = add(row, "td", typeof cell === "string" ? "" : "number", cell.text ?? cell);
        if (cell.share) place.style.setProperty("--share", `${100 * cell.share}%`);
      }
    }
    Object.assign(more, { hidden: kept.length <= limit, textContent: `Show more of the ${kept.length} rows` });
  }
  columns.forEach((name, column) => {
    const numeric = typeof rows[0]?.[column] === "object";
    add(head, "th", numeric ? "number" : "", name).onclick = () => {
      const compare = numeric ? (a, b) => b.value - a.value : (a, b) => a.localeCompare(b);
      const sign = sorted === column ? -1 : 1;
      order.sort((a, b) => sign * compare(rows[a][column], rows[b][column]));
      sorted = sign > 0 ? column : null;
      fill();
    };
  });
  filter.oninput = fill;
  fill();
}

function drawChart(pane, { bars, span, unit }) {
  const zoom = Object.assign(add(add(pane, "label", "zoom", "Zoom"), "input"), { type: "range", max: 60, value: 0 });
  const window = add(pane, "div", "chart");
  const sheet = add(window, "div");
  const ruler = add(sheet, "div", "ruler");
  sheet.style.height = `${bars.reduce((low, bar) => Math.max(low, bar.y + bar.height), 0) + 30}px`;
  for (const bar of bars) {
    const block = add(sheet, "div", `bar ${bar.tone}`);
    if (bar.height >= 13) add(block, "span", "", bar.label);
    const [left, width] = [bar.x, bar.width].map((share) => `${100 * share}%`);
    Object.assign(block.style, { left, width, top: `${bar.y + 24}px`, height: `${bar.height}px` });
    Object.assign(block, { title: bar.tip, onclick: () => showKey(bar.key) });
  }
  zoom.oninput = () => {
    const middle = (window.scrollLeft + window.clientWidth / 2) / sheet.offsetWidth;
    const factor = 2 ** (zoom.value / 10);
    sheet.style.width = `${100 * factor}%`;
    window.scrollLeft = middle * sheet.offsetWidth - window.clientWidth / 2;
    const rough = span / factor / 10;
    const step = [1, 2, 5, 10].map((k) => k * 10 ** Math.floor(Math.log10(rough))).find((k) => k >= rough);
    ruler.replaceChildren();
    for (let at = 0; at < span - step / 2; at += step) {
      add(ruler, "span", "", `${+at.toPrecision(6)} ${unit}`).style.left = `${(100 * at) / span}%`;
    }
  };
  zoom.oninput();
}

addTab("Graph", fillGraph);
for (const [name, parts] of Object.entries(data.tabs)) {
  addTab(name, (pane) => {
    for (const part of parts) {
      add(pane, "h2", "", part.title);
      add(pane, "p", "", part.note);
      (part.bars ? drawChart : drawTable)(pane, part);
    }
  });
}
if (data.picture) addSearch();
showTab(data.first_tab);
