"use strict";
// The picture. Each box comes with the layout of its children when they are folded. Opening one
// stretches that layout along both axes, which keeps every box in its place among its neighbours.

const PADDING = 18;
const OPEN_AT_FIRST = 24; // boxes

function svg(tag, attributes, parent, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text;
  return parent ? parent.appendChild(element) : element;
}

// A rising map of one axis, under which each span [from, to] is at least `needs` long.
function stretch(spans, length) {
  const stops = [...new Set([0, length, ...spans.flatMap((span) => [span.from, span.to])])].sort((a, b) => a - b);
  const moved = new Map([[stops[0], stops[0]]]);
  stops.slice(1).forEach((stop, k) => {
    const ending = spans.filter((span) => span.to === stop).map((span) => moved.get(span.from) + span.needs);
    moved.set(stop, Math.max(moved.get(stops[k]) + stop - stops[k], ...ending));
  });
  return (x) => {
    const next = stops.findIndex((stop) => stop >= x);
    if (next <= 0) return next ? x + moved.get(stops.at(-1)) - stops.at(-1) : x;
    const [a, b] = [stops[next - 1], stops[next]];
    return moved.get(a) + ((x - a) / (b - a)) * (moved.get(b) - moved.get(a));
  };
}

class Picture {
  constructor(boxes, holder, onSelect) {
    Object.assign(this, { boxes, onSelect, root: boxes[0], view: { x: 0, y: 0, scale: 1 } });
    for (const box of boxes) box.children = (box.children ?? []).map((number) => boxes[number]);
    for (const box of boxes) for (const child of box.children) child.parent = box;
    this.canvas = svg("svg", { id: "canvas" }, holder);
    const arrow = { id: "arrow", viewBox: "0 0 8 8", refX: 7.5, refY: 4, markerWidth: 7, markerHeight: 7 };
    const marker = svg("marker", { ...arrow, orient: "auto", markerUnits: "userSpaceOnUse" }, this.canvas);
    svg("path", { d: "M0 0.5L8 4L0 7.5z" }, marker);
    this.scene = svg("g", {}, this.canvas);
    this.listen();
    this.openFirst();
  }

  openFirst() {
    for (const box of this.boxes) box.open = false;
    let shown = 0;
    for (const queue = [this.root]; queue.length; ) {
      const box = queue.shift();
      const alone = !box.parent || box.parent.children.filter((other) => other.kind !== "port").length === 1;
      const minor = box.kind === "scope" && box.share < 0.4;
      if (!box.children.length || (!alone && (minor || shown + box.children.length > OPEN_AT_FIRST))) continue;
      box.open = true;
      shown += box.children.length;
      queue.push(...box.children.toSorted((a, b) => b.share - a.share));
    }
    this.draw();
  }

  measure(box) {
    [box.w, box.h] = [box.width, box.height];
    if (!box.open) return;
    box.children.forEach((child) => this.measure(child));
    const along = (axis, folded, needed) =>
      stretch(
        box.children.flatMap((child, k) => {
          const [centre, half] = [box.centres[k][axis], child[folded] / 2];
          return child.open ? [{ from: centre - half, to: centre + half, needs: child[needed] }] : [];
        }),
        box.size[axis],
      );
    const [fx, fy] = [along(0, "width", "w"), along(1, "height", "h")];
    box.w = Math.max(fx(box.size[0]) + 2 * PADDING, box.width);
    box.h = fy(box.size[1]) + box.height + 1.5 * PADDING;
    const left = (box.w - fx(box.size[0])) / 2;
    // Rows before the first open box, or after the last, stay compact if no edge has to get past it.
    const rows = box.children.flatMap((child, k) => (child.open ? [box.centres[k]] : []));
    const ends = [[-1, "from", "to"], [1, "to", "from"]].flatMap(([side, near, far]) => {
      const [x, y] = rows.toSorted((a, b) => side * (b[1] - a[1]))[0] ?? [];
      const beyond = (at) => side * (at - y) > 30;
      const passes = (edge) =>
        beyond(box.centres[edge[near]][1]) &&
        !beyond(box.centres[edge[far]][1]) &&
        !(box.children[edge[far]].open && box.centres[edge[far]][1] === y);
      const shift = Math.max(Math.min(fx(x) - x, fx(box.size[0]) - box.size[0]), 0);
      return rows.length && !box.edges.some(passes) ? [{ beyond, shift }] : [];
    });
    box.warp = ([x, y]) => {
      const end = ends.find(({ beyond }) => beyond(y));
      return [left + (end ? x + end.shift : fx(x)), box.height + PADDING / 2 + fy(y)];
    };
    box.children.forEach((child, k) => {
      const [x, y] = box.centres[k];
      const [a, b] = [-0.5, 0.5].map((side) => box.warp([x + side * child.width, y + side * child.height]));
      [child.x, child.y] = [(a[0] + b[0] - child.w) / 2, (a[1] + b[1] - child.h) / 2];
    });
  }

  draw() {
    this.measure(this.root);
    this.scene.replaceChildren();
    this.drawInside(this.root, this.scene);
  }

  drawInside(box, group) {
    box.edges?.forEach((edge, k) => this.drawEdge(box, edge, k, group));
    for (const child of box.children) this.drawBox(child, group);
  }

  drawEdge(box, edge, k, parent) {
    const route = box.routes[k];
    if (route.length < 4) return;
    let points = route.map(box.warp);
    const [source, target] = [box.children[edge.from], box.children[edge.to]];
    // An open box is met straight on. Any other is met in the middle of its border.
    const across = (child, other, towards) => {
      const x = direct ? other.x + other.w / 2 : towards[0];
      return child.open ? Math.min(Math.max(x, child.x + 24), child.x + child.w - 24) : child.x + child.w / 2;
    };
    const gap = route.at(-1)[1] - route[0][1];
    const direct = gap > 0 && gap < 56 && (source.open || target.open);
    const start = [across(source, target, points[3]), source.y + source.h];
    const end = [across(target, source.open ? { x: start[0], w: 0 } : source, points.at(-4)), target.y];
    if (direct) {
      const bend = Math.min((end[1] - start[1]) / 1.6, 60);
      points = [start, [start[0], start[1] + bend], [end[0], end[1] - bend], end];
    } else {
      for (const [child, fixed, at, step] of [[source, start, 0, 1], [target, end, route.length - 1, -1]]) {
        const [handle, knot] = [at + step, points[at + 3 * step]];
        points[handle] = fixed.map((value, axis) => value + route[handle][axis] - route[at][axis]);
        points[at] = fixed;
        if (child.open) [points[handle], points[handle + step]] = [fixed, knot].map(([x]) => [x, (fixed[1] + knot[1]) / 2]);
      }
    }
    const touches = [source, target].includes(this.selected);
    const group = svg("g", { class: touches ? "edge lit" : "edge" }, parent);
    const d = `M${points[0]}C${points.slice(1).join(" ")}`;
    svg("path", { d, class: "reach" }, group);
    svg("path", { d, "marker-end": "url(#arrow)" }, group);
    svg("title", {}, group, edge.tip);
    if (edge.label) {
      // The label's room begins at the line, wherever the stretching has moved that.
      const [x, y] = box.warp([box.labels[k][0] - edge.label.length * 2.75 - 4, box.labels[k][1]]);
      const left = direct ? (start[0] + end[0]) / 2 : x;
      svg("text", { x: left + 6, y: y + 3 }, group, edge.label);
    }
  }

  drawBox(box, parent) {
    const folds = box.children.length > 0;
    const states = [folds && (box.open ? "open" : "folded"), box === this.selected && "selected"];
    const names = ["box", box.kind, box.tone, ...states].filter(Boolean).join(" ");
    const group = svg("g", { class: names, transform: `translate(${box.x} ${box.y})` }, parent);
    const frame = { width: box.w, height: box.h, rx: box.kind === "port" ? 15 : 8 };
    if (folds && !box.open) svg("rect", { ...frame, x: 3, y: 3, class: "stack" }, group);
    const face = svg("g", { class: "face" }, group);
    face.box = box;
    svg("rect", { ...frame, class: "frame" }, face);
    const text = folds ? { x: 32 } : { x: box.w / 2, "text-anchor": "middle" };
    svg("text", { ...text, y: box.note ? 18 : 19.5, class: "title" }, face, box.title);
    if (box.note) svg("text", { ...text, y: 33, class: "note" }, face, box.note);
    if (box.share >= 0.01 && !box.open) {
      svg("rect", { x: 7, y: box.h - 4, width: (box.w - 14) * box.share + 2, height: 2.5, rx: 1, class: "cost" }, face);
    }
    if (folds) {
      const toggle = svg("g", { class: "toggle", transform: `translate(17 ${box.height / 2})` }, face);
      svg("circle", { r: 13 }, toggle);
      svg("path", { d: box.open ? "M-4 -2L0 2L4 -2" : "M-2 -4L2 0L-2 4" }, toggle);
    }
    if (box.open) this.drawInside(box, group);
  }

  corner(box) {
    if (!box.parent) return [0, 0];
    const [x, y] = this.corner(box.parent);
    return [x + box.x, y + box.y];
  }

  // The middle of the box's top edge stays where it is on the screen.
  toggle(box) {
    const anchor = () => this.corner(box).map((at, axis) => at + (axis ? 0 : box.w / 2));
    const before = anchor();
    box.open = !box.open;
    this.draw();
    const [dx, dy] = anchor().map((at, axis) => (before[axis] - at) * this.view.scale);
    this.look(this.view.x + dx, this.view.y + dy);
  }

  select(box) {
    this.selected = box;
    this.draw();
    this.onSelect(box);
  }

  reveal(box) {
    for (let around = box.parent; around; around = around.parent) around.open = true;
    this.select(box);
    const [{ width, height }, [x, y]] = [this.canvas.getBoundingClientRect(), this.corner(box)];
    this.look(width / 2 - x - box.w / 2, height / 2 - y - box.height / 2, 1);
  }

  look(x, y, scale = this.view.scale) {
    this.view = { x, y, scale };
    this.scene.setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
  }

  // A picture that would be smaller than `least` shows its top.
  fit(least = 0) {
    const { width, height } = this.canvas.getBoundingClientRect();
    const [w, h, top] = [this.root.w, this.root.h - this.root.height, this.root.height];
    const scale = Math.max(Math.min(width / w, (height - 16) / h, 1.15), least);
    this.look((width - w * scale) / 2, Math.max((height - h * scale) / 2, 8) - top * scale, scale);
  }

  zoom(factor, at) {
    const { width, height } = this.canvas.getBoundingClientRect();
    const [[x, y], view] = [at ?? [width / 2, height / 2], this.view];
    const change = Math.min(Math.max(view.scale * factor, 0.02), 3) / view.scale;
    this.look(x - (x - view.x) * change, y - (y - view.y) * change, view.scale * change);
  }

  listen() {
    const canvas = this.canvas;
    let drag = null;
    let last = null;
    canvas.addEventListener("pointerdown", (event) => {
      drag = { x: event.clientX, y: event.clientY, view: this.view, target: event.target, moved: false };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => {
      if (!drag) return;
      const [dx, dy] = [event.clientX - drag.x, event.clientY - drag.y];
      drag.moved ||= Math.hypot(dx, dy) > 4;
      if (drag.moved) this.look(drag.view.x + dx, drag.view.y + dy);
    });
    canvas.addEventListener("pointercancel", () => (drag = null));
    canvas.addEventListener("pointerup", (event) => {
      const target = drag?.moved === false && drag.target;
      drag = null;
      if (!target) return;
      // A click redraws the box, so the browser cannot tell a double click.
      const box = target.closest(".face")?.box;
      const twice = box && last?.box === box && event.timeStamp - last.time < 400;
      const toggles = box?.children.length && (twice || target.closest(".toggle"));
      last = toggles ? null : { box, time: event.timeStamp };
      if (toggles) this.toggle(box);
      else this.select(box);
    });
    canvas.addEventListener(
      "wheel",
      (event) => {
        event.preventDefault();
        const { left, top } = canvas.getBoundingClientRect();
        const factor = Math.exp(-Math.max(Math.min(event.deltaY, 25), -25) / 120);
        if (event.ctrlKey || event.metaKey) this.zoom(factor, [event.clientX - left, event.clientY - top]);
        else this.look(this.view.x - event.deltaX, this.view.y - event.deltaY);
      },
      { passive: false },
    );
  }
}
