"use strict";
// Every text of the data becomes a text node, never markup.

const data = JSON.parse(document.getElementById("data").textContent);
const SVG = "http://www.w3.org/2000/svg";
const ROW = 32, BOX = 20, GAP = 9, LETTER = 6.7, MAX_LETTERS = 44, NAMES = 92, HEADING = 20;
const KINDS = ["copy", "mma", "access", "signal", "wait", "barrier", "step", "stuck"];
const STATES = { u: "undefined", n: "NaN", i: "infinite" };
const darkMode = matchMedia("(prefers-color-scheme: dark)");

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (tag, style, ...children) => fill(document.createElement(tag), { class: style }, children);
const svg = (tag, attributes, ...children) => fill(document.createElementNS(SVG, tag), attributes, children);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const withCode = (text) => text.split("`").map((part, at) => (at % 2 ? html("code", "", part) : part));
const baseName = (place) => place.split(/[\\/]/).pop();
const sourceOf = (line) => `${baseName(data.lines[line].place)}  ${data.lines[line].text}`;

function side({ place, line, label, source, callers }, at) {
  const rows = source.map(([number, text]) =>
    html("span", number === line ? "marked" : "", `${String(number).padStart(4)}  ${text}`));
  const where = fill(html("p", "faint", baseName(place)), { title: place }, []);
  return html("div", `side${at}`, html("p", "", withCode(label)), where, rows.length && html("pre", "", rows),
    callers.map((call) => html("p", "faint", call)));
}

// An event starts after the last of its own track, and after whatever it waited for.
function layOut({ tracks, events }) {
  const tops = [], ends = tracks.map(() => 0), boxes = new Map();
  let height = 0, width = 0;
  tracks.forEach(([, group], at) => {
    if (at === 0 || group !== tracks[at - 1][1]) height += HEADING;
    tops.push(height);
    height += ROW;
  });
  for (const event of events) {
    const full = event.kind === "barrier" ? "" : event.label.replaceAll("`", "").replace("has waited for", "awaits");
    const text = full.length > MAX_LETTERS ? `${full.slice(0, MAX_LETTERS - 1)}…` : full;
    const after = event.causes.map((cause) => boxes.get(cause)?.right ?? 0);
    const left = Math.max(ends[event.track], ...after) + (text ? GAP : 3);
    const right = left + (text ? text.length * LETTER + 10 : 4);
    boxes.set(event.id, { event, text, left, right, top: tops[event.track] + (ROW - BOX) / 2 });
    ends[event.track] = right;
    width = Math.max(width, right + GAP);
  }
  return { tops, boxes, width, height };
}

function arrow(from, to) {
  const [x1, y1, x2, y2] = [from.right, from.top + BOX / 2, to.left, to.top + BOX / 2];
  const d = y1 === y2 && x2 - x1 > GAP
    ? `M${x1 - 4},${from.top} C${x1},${from.top - 8} ${x2},${to.top - 8} ${x2 + 6},${to.top}`
    : `M${x1},${y1} C${x1 + 12},${y1} ${x2 - 12},${y2} ${x2},${y2}`;
  return svg("path", to.text ? { d, class: "arrow", "marker-end": "url(#head)" } : { d, class: "arrow minor" });
}

function timeline(part) {
  if (!part.events.length) return [];
  const { tops, boxes, width, height } = layOut(part);
  const readout = html("p", "readout", "Point at an event to see its line, and all that it waited for.");
  const names = part.tracks.flatMap(([name, group], at) => [
    group !== part.tracks[at - 1]?.[1] && svg("text", { x: 6, y: tops[at] - 4, class: "group" }, group),
    svg("text", { x: 6, y: tops[at] + ROW / 2 + 4 }, name),
  ]);
  const drawing = svg("svg", { width, height },
    svg("marker", { id: "head", viewBox: "0 0 6 6", refX: 6, refY: 3, markerWidth: 6, markerHeight: 6, orient: "auto" },
      svg("path", { d: "M0,0 L6,3 L0,6 z" })));
  const arrows = (id, causes) => causes.filter((cause) => boxes.has(cause)).map((cause) => arrow(boxes.get(cause), boxes.get(id)));
  const others = svg("g", {});
  drawing.append(...part.events.flatMap(({ id, causes }) => arrows(id, causes.slice(-1))), others);
  for (const { event, text, left, right, top } of boxes.values()) {
    const at = part.sides.indexOf(event.id);
    const style = `event ${event.kind}${at < 0 ? "" : ` side${at}`}`;
    const box = svg("rect", { x: left, y: top, width: right - left, height: BOX, rx: 3, class: style, tabindex: at < 0 ? -1 : 0 });
    box.onpointerenter = box.onfocus = () => {
      others.replaceChildren(...arrows(event.id, event.causes));
      const times = event.count > 1 ? `, ${event.count} instructions` : "";
      readout.textContent = `${part.tracks[event.track][0]}: ${event.label}${times}\n${sourceOf(event.line)}`;
    };
    drawing.append(box, svg("text", { x: left + 5, y: top + BOX / 2 + 4 }, text));
  }
  const scroller = html("div", "scroller", drawing), focus = boxes.get(part.sides[0]);
  if (focus) afterLayout.push(() => (scroller.scrollLeft = focus.right - 0.8 * scroller.clientWidth));
  const longest = Math.max(...part.tracks.map(([, group]) => group.length));
  const kinds = KINDS.filter((kind) => part.events.some((event) => event.kind === kind));
  return [
    html("h3", "", "Timeline"),
    html("p", "faint", kinds.map((kind) => html("span", `key ${kind}`, kind)),
      ` It shows order, not time. An arrow leads to the wait that it ends. ` +
      `These are ${part.events.length} of ${counted(data.events, "event")}.`),
    html("div", "timeline", svg("svg", { width: Math.max(NAMES, longest * LETTER + 12), height }, names), scroller),
    readout,
  ];
}

function slots({ owner, buffer, is_by_copy, steps }) {
  const numbers = [...new Set(steps.map(([, slot]) => slot))].sort((a, b) => a - b);
  const row = (number) => html("tr", "", html("th", "", `slot ${number}`),
    steps.map(([, slot, holds], at) => {
      const isNew = is_by_copy || holds !== steps[at - 1]?.[2];
      return slot === number ? html("td", isNew ? "copy" : "", holds) : html("td", "");
    }));
  const head = html("tr", "", html("th", "", is_by_copy ? "copy" : "step"), steps.map(([step]) => html("th", "", step)));
  return [
    html("p", "", withCode(buffer), html("span", "faint", ` in ${owner}`)),
    html("div", "scroller", html("table", "", head, numbers.map(row))),
  ];
}

function pipeline(part) {
  if (!part.slots.length) return [];
  const about = part.slots[0].is_by_copy
    ? "Each TMA load, under the part of the buffer that it fills, with its corner in the tensor map."
    : "The block that the body sees at each step, in the slot that holds it. A new block is shaded.";
  return [html("h3", "", "Pipeline slots"), html("p", "faint", about), ...part.slots.flatMap(slots)];
}

function colour(state, share, isEven) {
  const dark = darkMode.matches;
  if (state === "u") return Array(3).fill((dark ? 70 : 170) + (isEven ? 0 : 36));
  if (state !== ".") return state === "n" ? [232, 30, 200] : [20, 190, 90];
  const zero = dark ? [20, 23, 28] : [255, 255, 255];
  const full = share < 0 ? (dark ? [80, 160, 255] : [25, 90, 190]) : dark ? [255, 165, 60] : [205, 90, 10];
  return zero.map((from, at) => from + (full[at] - from) * Math.abs(share));
}

function heatMap({ name, space, owner, dtype, shape, is_logical, marked, map }) {
  const { columns, cell, states, values, writers } = map, rows = values.length / columns;
  const numbers = values.filter((_, at) => states[at] === ".");
  const largest = numbers.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const [wide, high] = [Math.max(1, Math.floor(256 / columns)), Math.max(1, Math.min(Math.floor(160 / rows), 16))];
  const canvas = fill(html("canvas", ""), { width: columns * wide, height: rows * high, role: "img", "aria-label": name }, []);
  const paint = () => {
    const pen = canvas.getContext("2d"), image = pen.createImageData(canvas.width, canvas.height);
    for (let y = 0; y < canvas.height; y++) {
      for (let x = 0; x < canvas.width; x++) {
        const at = Math.floor(y / high) * columns + Math.floor(x / wide), pixel = 4 * (y * canvas.width + x);
        image.data.set(colour(states[at], values[at] / (largest || 1), (x + y) % 8 < 4), pixel);
        image.data[pixel + 3] = 255;
      }
    }
    pen.putImageData(image, 0, 0);
    if (!marked) return;
    const row = marked.slice(0, -1).reduce((sum, index, axis) => sum * shape[axis] + index, 0);
    [pen.strokeStyle, pen.lineWidth] = ["#f02d36", 2];
    pen.strokeRect(Math.floor((marked.at(-1) ?? 0) / cell[1]) * wide - 4, Math.floor(row / cell[0]) * high - 4, wide + 8, high + 8);
  };
  paint();
  darkMode.addEventListener("change", paint);
  const facts = [
    numbers.length && `magnitudes up to ${Number(largest.toPrecision(4))}`,
    map.undefined && `${map.undefined.toLocaleString("en")} undefined`,
    map.not_finite && `${map.not_finite.toLocaleString("en")} not finite`,
  ].filter(Boolean).join(", ");
  const readout = html("p", "readout faint", facts);
  canvas.onpointerleave = () => (readout.textContent = facts);
  canvas.onpointermove = ({ offsetX, offsetY }) => {
    const within = (offset, size, count) => Math.min(count - 1, Math.max(0, Math.floor((offset / size) * count)));
    const [row, column] = [within(offsetY, canvas.clientHeight, rows), within(offsetX, canvas.clientWidth, columns)];
    const at = row * columns + column, index = shape.length ? [column * cell[1]] : [];
    for (let axis = shape.length - 2, rest = row * cell[0]; axis >= 0; axis--) {
      index.unshift(rest % shape[axis]);
      rest = Math.floor(rest / shape[axis]);
    }
    const element = cell[0] * cell[1] > 1 ? `the gravest of ${cell.join(" x ")} from ` : "";
    const nobody = states[at] === "u" ? "never written" : "";
    const writer = writers[at] === null ? nobody : sourceOf(writers[at]);
    readout.textContent = `${element}[${index.join(", ")}]: ${STATES[states[at]] ?? values[at]}\n${writer}`;
  };
  const about = `${dtype}[${shape.join(", ")}]${is_logical ? "" : ", raw"}, ${space} of ${owner}`;
  return html("figure", "", html("figcaption", "", html("strong", "", withCode(name)), html("div", "faint", about)), canvas, readout);
}

function memory({ moment, buffers, barriers, omitted }) {
  return [
    html("h2", "", `Memory, ${moment}`),
    html("p", "faint", "Orange is positive, blue negative, pink NaN, green infinite and hatched undefined. " +
      "Point at an element to see the line that wrote it."),
    html("div", "maps", buffers.map(heatMap)),
    barriers.length && html("h3", "", "Barriers and semaphores"),
    html("div", "scroller", html("table", "", barriers.map((row) => html("tr", "", row.map((text) => html("td", "", text)))))),
    omitted && html("p", "faint", `${omitted} more are left out.`),
  ];
}

function finding({ severity, kind, message, sides, notes, help, window: part }, at) {
  return html("section", "finding",
    html("h2", "", html("span", severity, `${severity}[${kind}] `), withCode(message)),
    html("div", "sides", sides.map(side)),
    notes.map((note) => html("p", "", html("strong", "", "Note: "), withCode(note))),
    help && html("p", "", html("strong", "", "Help: "), withCode(help)),
    timeline(part),
    at === 0 && pipeline(part));
}

function verdict({ deterministic, reasons, waivers, stand_ins }) {
  const listed = (label, items) => items.length && html("p", "", html("strong", "", label), withCode(items.join(", ")));
  return html("section", "verdict",
    html("p", "", html("strong", "", "Verdict: "),
      deterministic ? "deterministic. For these inputs, every schedule ends with the same bytes." : "not proved."),
    reasons.map((reason) => listed("Reason: ", [reason])),
    listed("Waivers: ", waivers),
    listed("Stand-ins: ", stand_ins));
}

const afterLayout = [];
document.title = `${data.name}: tilesim report`;
fill(document.querySelector("main"), {}, [
  html("h1", "", data.name),
  html("p", "faint", `${data.target}, seed ${data.seed}, ${counted(data.findings.length + data.omitted, "finding")}`),
  data.failure && html("p", "error", data.failure),
  data.verdict && verdict(data.verdict),
  data.findings.map(finding),
  data.omitted && html("p", "faint", `${data.omitted} more findings are left out.`),
  data.start && [...timeline(data.start), ...pipeline(data.start)],
  data.memory && memory(data.memory),
  data.printed.length && [html("h2", "", "The first lines printed"), html("pre", "", data.printed.map((line) => html("span", "", line)))],
]);
afterLayout.forEach((work) => work());
