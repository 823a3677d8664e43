// Trait charts: a dot for each frame in daylight, and a line through the summaries of each day or three.

import { $, $$, element, get, Refusal } from "./page.js";
import { seekTime } from "./scrubber.js";
import { api, fromLocal, iso, regionName, toLocal } from "./site.js";

const COLOURS = ["#2f9155", "#3b7dd8", "#e08a1e", "#a55bc7", "#d6504a", "#17a2a8", "#8c6d46", "#d45c9f"];
const MARGIN = { l: 52, r: 12, t: 8, b: 36 };
const DOTS = 1000;
const [DATE, TIME] = ["%-d %b %Y", "%-d %b %Y, %H:%M"];

// `frames` names a frame's value, whose summary adds _90. `days` names a value that only days have.
const CHARTS = {
  cover: { frames: "canopy_cover", tick: ".2~%", hover: ".1%" },
  growth: { days: "growth_rate", tick: ".2~%", hover: "+.2%", rangemode: "tozero" },
  gcc: { frames: "gcc", tick: ".3f", hover: ".4f" },
  rcc: { frames: "rcc", tick: ".3f", hover: ".4f" },
  area: { frames: "area_cm2", tick: ",~r", hover: ",.1f", optional: true },
  psnr: { tick: ".1~f", hover: ".1f", optional: true },
};

const chosen = new Map([["", COLOURS[0]]]);
let series = [];
let audits = [];
let shown = { span: {}, regions: [] };
let cursor;
let library;
let latest;

/** Plotly is large, so it comes after the picture. */
function plotly() {
  return (library ??= new Promise((onload, reject) => {
    const onerror = () => reject(new Refusal("The chart library did not load. Reload the page."));
    document.head.append(element("script", { src: "/static/plotly/plotly.min.js", onload, onerror }));
  }));
}

/** Plotly reads tags and entities in a name. */
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function trace(chart, name, times, y, format, style) {
  const hovertemplate = `%{meta[0]}: <b>%{y:${chart.hover}}</b><br>%{x|${format}}<extra></extra>`;
  return { x: times.map(toLocal), y, customdata: times, meta: [asText(name)], hovertemplate, ...style };
}

function line(color, count) {
  return { mode: count > 45 ? "lines" : "lines+markers", line: { color, width: 2.5 }, marker: { size: 8 } };
}

function traces(chart) {
  if (chart === CHARTS.psnr) {
    const [times, values] = ["time", "psnr"].map((key) => audits.map((audit) => audit[key]));
    return [trace(chart, "PSNR", times, values, TIME, line(COLOURS[0], audits.length))];
  }
  return series.flatMap(({ name, colour, frames, days, noons }) => {
    const key = chart.days ?? `${chart.frames}_90${$("#days").value}`;
    const values = days.map((day) => day[key]);
    const summary = trace(chart, name, noons, values, DATE, line(colour, days.length));
    if (!chart.frames) return [summary];
    const marker = { color: colour, size: frames.time.length > 300 ? 3 : 5, opacity: 0.35 };
    return [trace(chart, name, frames.time, frames[chart.frames], TIME, { mode: "markers", marker }), summary];
  });
}

function extent() {
  const times = series.flatMap(({ frames, noons }) => [...frames.time, ...noons]);
  const [first, last] = times.length ? [Math.min(...times), Math.max(...times)] : [0, 0];
  const room = Math.max((last - first) / 50, 600);
  return [first - room, last + room];
}

function layout(chart) {
  const style = getComputedStyle(document.body);
  const [soft, line, card, ink] = ["--soft", "--line", "--card", "--ink"].map((name) => style.getPropertyValue(name));
  const tickformatstops = [
    { dtickrange: [null, 86_399_999], value: "%H:%M<br>%-d %b" },
    { dtickrange: [86_400_000, null], value: "%-d %b<br>%Y" },
  ];
  const axis = { fixedrange: true, gridcolor: line, linecolor: line, zerolinecolor: soft, nticks: 7 };
  return {
    margin: MARGIN,
    showlegend: false,
    dragmode: false,
    paper_bgcolor: card,
    plot_bgcolor: card,
    font: { family: style.fontFamily, size: 11, color: soft },
    hoverlabel: { bgcolor: card, bordercolor: line, font: { family: style.fontFamily, color: ink } },
    xaxis: { ...axis, type: "date", range: extent().map(toLocal), showgrid: false, tickangle: 0, tickformatstops },
    yaxis: { ...axis, tickformat: chart.tick, ticklabelstandoff: 6, rangemode: chart.rangemode },
  };
}

async function render() {
  await plotly();
  const cards = Object.entries(CHARTS).map(([name, chart]) => {
    const [card, data] = [$(`#${name}-chart`), traces(chart)];
    const filled = data.some(({ y }) => y.some((value) => value !== null));
    $("p", card).hidden = filled;
    card.hidden = Boolean(chart.optional) && !filled;
    return { card, chart, data };
  });
  const visible = cards.filter(({ card }) => !card.hidden);
  for (const [index, { card, chart, data }] of visible.entries()) {
    card.classList.toggle("wide", index === visible.length - 1 && index % 2 === 0);
    const plot = $(".plot", card);
    const first = !plot.data;
    await Plotly.react(plot, data, { ...layout(chart), width: plot.clientWidth }, { displayModeBar: false });
    if (first) plot.on("plotly_click", ({ points }) => seekTime(points[0].customdata));
  }
  moveCursor();
}

function moveCursor() {
  const [first, last] = extent();
  const share = (cursor - first) / (last - first);
  for (const mark of $$(".cursor")) {
    mark.hidden = !(share >= 0 && share <= 1);
    mark.style.left = `calc(${MARGIN.l}px + ${share} * (100% - ${MARGIN.l + MARGIN.r}px))`;
  }
}

async function fetchSeries([region, colour], query) {
  const { frames, days } = await get(`${api}/traits`, { ...query, region, limit: Math.round(DOTS / chosen.size) });
  // A day's summary stands at noon, or as near to it as the frames reach.
  const within = (time) => Math.min(Math.max(time, frames.time[0] ?? time), frames.time.at(-1) ?? time);
  const noons = days.map(({ date }) => within(fromLocal(`${date}T12:00`)));
  return { name: regionName(region), colour, frames, days, noons };
}

function choose(name) {
  if (chosen.has(name) && chosen.size > 1) chosen.delete(name);
  else if (!chosen.has(name)) {
    if (chosen.size === COLOURS.length) chosen.delete([...chosen.keys()][0]);
    chosen.set(name, COLOURS.find((colour) => ![...chosen.values()].includes(colour)));
  }
  return show();
}

function listChips() {
  const names = ["", ...shown.regions.map(({ name }) => name)];
  for (const name of chosen.keys()) if (!names.includes(name)) chosen.delete(name);
  if (!chosen.size) chosen.set("", COLOURS[0]);
  const chips = $("#chips");
  if (JSON.stringify($$("button", chips).map(({ value }) => value)) !== JSON.stringify(names)) {
    const chip = (value) => element("button", { value, onclick: () => choose(value) }, regionName(value));
    chips.replaceChildren(...names.map(chip));
  }
  chips.hidden = names.length === 1;
  for (const chip of chips.children) {
    chip.setAttribute("aria-pressed", chosen.has(chip.value));
    chip.style.setProperty("--colour", chosen.get(chip.value) ?? "");
  }
}

/** `what` has the `span` and the `regions`. */
export async function show(what = shown) {
  const call = (latest = {});
  shown = what;
  listChips();
  const query = { since: iso(shown.span.since), until: iso(shown.span.until) };
  const fetched = await Promise.all([get(`${api}/audits`, query), ...[...chosen].map((one) => fetchSeries(one, query))]);
  if (call !== latest) return;
  [audits, ...series] = fetched;
  await render();
}

document.addEventListener("scrubbed", ({ detail }) => ((cursor = detail), moveCursor()));
$("#days").addEventListener("change", render);
let width = innerWidth;
addEventListener("resize", () => width !== innerWidth && (width = innerWidth) && render());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
