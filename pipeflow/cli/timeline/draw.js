"use strict";
// Only what is in view is drawn, so a call of hours stays quick. Text is only ever textContent.

const chart = JSON.parse(document.getElementById("chart").textContent);
const $ = (selector) => document.querySelector(selector);
const [scroller, canvas] = [$("#scroller"), $("#canvas")];
const [AXIS, ROW, TICKS, MOST_ROWS] = [20, 21, 9, 6];
const NAMES = {
  speech: "caller speaks", typed: "typed or keyed", playback: "playback", request: "request",
  draft: "draft", discarded: "discarded draft", wasted: "request of a discarded draft",
  tool: "tool", hold: "hold", interruption: "interruption", "hang-up": "hang-up",
  failed: "failed attempt", error: "error", frame: "frame",
};
const STEPS = [0.01, 0.05, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600];
const COLOURS = ["#2b7de0", "#e0a100", "#12a5b8", "#1b9e62", "#9356d6", "#e8690c", "#d6569b"];
const length = Math.max(chart.duration, 1) * 1.01;
const bars = chart.lanes.flatMap((lane) => lane.bars);
const errors = bars.filter((bar) => bar.kind === "error").sort((a, b) => a.start - b.start);
let scale = 1; // pixels a second

function add(parent, tag, className, text = "", pixels = {}) {
  const element = parent.appendChild(document.createElement(tag));
  Object.assign(element, { className, textContent: text });
  for (const [name, value] of Object.entries(pixels)) element.style[name] = `${value}px`;
  return element;
}

function clock(seconds, digits) {
  const rounded = Number(seconds.toFixed(digits));
  const rest = (rounded % 60).toFixed(digits).padStart(digits ? digits + 3 : 2, "0");
  return `${Math.floor(rounded / 60)}:${rest}`;
}

function explain(element, bar) {
  const lasted = bar.end > bar.start ? ` for ${(bar.end - bar.start).toFixed(3)} s` : "";
  const text = bar.text && `: ${bar.text.trim()}${bar.count > 1 ? ` × ${bar.count}` : ""}`;
  const detail = bar.detail.replaceAll("\n", " · ");
  element.onpointerenter = () => {
    $("#detail").textContent = `${clock(bar.start, 3)}${lasted}, ${NAMES[bar.kind]}${text}\n${detail}`;
  };
}

function draw() {
  const from = scroller.scrollLeft / scale;
  const to = from + scroller.clientWidth / scale;
  const isInView = (bar) => bar.end >= from - 200 / scale && bar.start <= to;
  const drawn = document.createDocumentFragment();
  const step = STEPS.find((each) => each * scale >= 70) ?? Math.ceil(70 / scale);
  for (let n = Math.floor(from / step); n * step <= to; n++) {
    add(drawn, "div", "time", clock(n * step, step < 1 ? 2 : 0), { left: n * step * scale });
  }
  for (const lane of chart.lanes) {
    add(drawn, "div", "rule", "", { top: lane.top });
    drawBars(drawn, lane, lane.bars.filter(isInView));
    drawTicks(drawn, lane, lane.ticks.filter(isInView));
  }
  for (const bar of chart.across.filter(isInView)) {
    if (scale >= 4) explain(add(drawn, "div", `across ${bar.kind}`, "", { left: bar.start * scale }), bar);
  }
  canvas.replaceChildren(drawn);
  place($("#window"), from, to);
}

function drawBars(parent, lane, visible) {
  const nextInRow = [];
  for (const bar of visible.reverse()) {
    const left = bar.start * scale;
    const width = Math.max((bar.end - bar.start) * scale, scale < 4 ? 1 : 4);
    const row = Math.min(bar.row, MOST_ROWS - 1);
    const next = nextInRow[row] ?? Infinity;
    if (next - left < 1 && bar.kind !== "error") continue;
    nextInRow[row] = left;
    const element = add(parent, "div", `bar ${bar.kind}`, "", { left, width, top: lane.top + 3 + row * ROW });
    explain(element, bar);
    // A label may run on past a short bar, and stays in view on a long one.
    const inset = Math.max(Math.min(scroller.scrollLeft - left, width), 0);
    const room = Math.min(next - left - 3, Math.max(width, 320)) - inset;
    if (room > 24) add(element, "span", "", bar.text, { left: inset, maxWidth: room }).dir = "auto";
  }
}

function drawTicks(parent, lane, visible) {
  const groups = []; // frames too close to point at one by one
  for (const tick of scale < 4 ? [] : visible) {
    const last = groups.at(-1);
    if (last && (tick.start - last[0].start) * scale < 4) last.push(tick);
    else groups.push([tick]);
  }
  for (const group of groups) {
    const { start } = group[0];
    const end = Math.max(...group.map((tick) => tick.end));
    const pixels = { left: start * scale, width: Math.max((end - start) * scale, 3), top: lane.bottom - 7 };
    const text = group.map((tick) => tick.text + (tick.count > 1 ? ` × ${tick.count}` : "")).join(", ");
    const detail = group.map((tick) => tick.detail).filter(Boolean).join("\n");
    explain(add(parent, "div", "frame", "", pixels), { kind: "frame", start, end, text, detail });
  }
}

function place(element, start, end) {
  element.style.left = `${(100 * start) / length}%`;
  element.style.width = `${(100 * (end - start)) / length}%`;
}

// Shows the moment `at`, `x` pixels from the left edge.
function show(wanted, at, x) {
  const widest = Math.min(2000, 1e7 / length); // browsers limit an element's width
  scale = Math.max(Math.min(wanted, widest), scroller.clientWidth / length);
  canvas.style.width = `${length * scale}px`;
  scroller.scrollLeft = at * scale - x;
  draw();
}

const zoom = (factor, x = scroller.clientWidth / 2) => show(scale * factor, (scroller.scrollLeft + x) / scale, x);
const goTo = (at) => show(Math.max(scale, 60), at, scroller.clientWidth / 3);
const delayOf = (turn) => turn.parts.reduce((sum, [, seconds]) => sum + seconds, 0);
const partNames = [...new Set(chart.turns.flatMap((turn) => turn.parts.map(([name]) => name)))];

function coloured(element, name) {
  element.style.setProperty("--colour", COLOURS[partNames.indexOf(name) % COLOURS.length]);
  return element;
}

function listTurns(turns) {
  const longest = turns.reduce((most, turn) => Math.max(most, delayOf(turn)), 0.001);
  $("tbody").replaceChildren();
  for (const turn of turns) {
    const row = add($("tbody"), "tr", "");
    for (const text of [clock(turn.start, 1), turn.said, turn.reply, `${delayOf(turn).toFixed(2)} s`]) {
      add(row, "td", "", text).title = text;
    }
    const cell = add(row, "td", "");
    for (const [name, seconds] of turn.parts) {
      const label = seconds / longest > 0.055 ? seconds.toFixed(2) : "\u00a0";
      const part = coloured(add(cell, "span", "part", label), name);
      part.style.width = `${(99 * seconds) / longest}%`;
      part.title = `${name}: ${seconds.toFixed(3)} s`;
    }
    row.tabIndex = 0;
    row.onclick = () => goTo(turn.start);
    row.onkeydown = (event) => event.key === "Enter" && goTo(turn.start);
  }
}

function summary() {
  const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
  const countOf = (kind) => counted([...bars, ...chart.across].filter((bar) => bar.kind === kind).length, NAMES[kind]);
  const delays = chart.turns.map(delayOf).sort((a, b) => a - b);
  const median = (delays[delays.length >> 1] + delays[(delays.length - 1) >> 1]) / 2;
  const turns = counted(delays.length, "turn") + (delays.length ? `, median delay ${median.toFixed(2)} s` : "");
  return [clock(chart.duration, 0), turns, ...["interruption", "discarded", "error"].map(countOf), chart.ending].join(" · ");
}

document.title = $("h1").textContent = chart.title;
$("#summary").textContent = summary();
let bottom = AXIS;
for (const lane of chart.lanes) {
  const rows = lane.bars.reduce((most, bar) => Math.max(most, bar.row + 1), 0);
  const height = Math.max(Math.min(rows, MOST_ROWS) * ROW + 3 + (lane.ticks.length ? TICKS : 2), 24);
  Object.assign(lane, { top: bottom, bottom: (bottom += height) });
  add($("#names"), "div", "", lane.name, { height });
}
canvas.style.height = `${bottom}px`;
for (const kind of ["speech", "playback", "request", "draft", "discarded", "tool", "hold", "interruption", "hang-up", "error"]) {
  add($("#legend"), "span", `key ${kind}`, kind === "error" ? "error or failed attempt" : NAMES[kind]);
}
for (const bar of bars.filter((each) => ["speech", "playback", "error"].includes(each.kind))) {
  place(add($("#overview"), "div", bar.kind), bar.start, bar.end);
}
if (partNames.length) $("#parts").replaceChildren();
for (const name of partNames) coloured(add($("#parts"), "span", "key", name), name);
listTurns(chart.turns);

let errorsSeen = 0;
$("#next-error").hidden = !errors.length;
$("#next-error").onclick = () => goTo(errors[errorsSeen++ % errors.length].start);
$("#in").onclick = () => zoom(2);
$("#out").onclick = () => zoom(0.5);
$("#fit").onclick = () => zoom(0);
$("#by-time").onclick = () => listTurns(chart.turns);
$("#by-delay").onclick = () => listTurns([...chart.turns].sort((a, b) => delayOf(b) - delayOf(a)));
$("#overview").onclick = (event) => {
  const { left, width } = $("#overview").getBoundingClientRect();
  goTo(((event.clientX - left) / width) * length);
};
scroller.onscroll = draw;
onresize = () => zoom(1);
scroller.addEventListener("wheel", (event) => {
  if (!event.ctrlKey) return;
  event.preventDefault();
  zoom(1.004 ** -event.deltaY, event.clientX - scroller.getBoundingClientRect().left);
}, { passive: false });
show(30, 0, 0);
