// Joins the parts of a node's page. One range of dates rules the time-lapse, the charts and the downloads.

import * as charts from "./charts.js";
import * as compare from "./compare.js";
import { $, $$, address, get, press, refresh, send, Refusal } from "./page.js";
import * as editor from "./regions.js";
import * as scrubber from "./scrubber.js";
import { api, DAY, fromLocal, iso, toLocal } from "./site.js";

const MEASURING_MS = 2000;

const [from, to] = [$("#from"), $("#to")];
let lastDays = 0;
let timeline;
let latest;
let loaded;
let measuring;

function span() {
  const midnight = (field) => (field.value ? fromLocal(`${field.value}T00:00`) : undefined);
  if (lastDays === undefined) return { since: midnight(from), until: to.value ? midnight(to) + DAY : undefined };
  return lastDays ? { since: Number($("#state").dataset.newest) - lastDays * DAY } : {};
}

function linkDownloads() {
  const { since, until } = span();
  for (const link of $$("[data-export]")) {
    const [file, own] = link.dataset.export.split("?");
    const query = { since: iso(since), until: iso(until), ...Object.fromEntries(new URLSearchParams(own)) };
    if (file.endsWith(".mp4")) query.nights = !$("#daylight").checked;
    link.href = address(`${api}/export/${file}`, query);
    link.setAttribute("aria-disabled", !timeline.frames.length);
  }
}

async function load() {
  const [call, range] = [(latest = {}), span()];
  if (range.since >= range.until) throw new Refusal("The range is empty: its first day comes after its last.");
  const query = { since: iso(range.since), until: iso(range.until), daylight: $("#daylight").checked };
  const [fresh] = await Promise.all([get(`${api}/timeline`, query), editor.load()]);
  if (call !== latest) return;
  timeline = fresh;
  if (lastDays !== undefined && timeline.frames.length) {
    from.value = toLocal(timeline.frames[0].time).slice(0, 10);
    to.value = toLocal(timeline.frames.at(-1).time).slice(0, 10);
  }
  linkDownloads();
  await Promise.all([
    scrubber.setFrames(timeline),
    charts.show({ span: range, regions: editor.regions }),
  ]);
}

/** Load again only if the node has changed, and look sooner while its history is being measured. */
async function follow() {
  const state = $("#state").outerHTML;
  clearTimeout(measuring);
  if (Number($("#state").dataset.behind)) measuring = setTimeout(() => document.hidden || refresh(), MEASURING_MS);
  if (state !== loaded) await load();
  loaded = state;
}

$("#views").addEventListener("click", async ({ target }) => {
  const { view } = target.dataset;
  if (!view) return;
  press($("#views"), target);
  $(".viewer").dataset.view = view;
  for (const part of $$("[data-views]")) part.hidden = !part.dataset.views.split(" ").includes(view);
  scrubber.stop();
  await editor.begin();
  if (view === "compare") await compare.open(timeline.frames);
});

$("#presets").addEventListener("click", ({ target }) => {
  if (!target.dataset.days) return undefined;
  press($("#presets"), target);
  lastDays = Number(target.dataset.days);
  return load();
});

$("#range").addEventListener("change", () => {
  if (!from.validity.valid || !to.validity.valid) return undefined;
  press($("#presets"));
  lastDays = undefined;
  return load();
});

$("#site").addEventListener("submit", async (event) => {
  event.preventDefault();
  const changed = $$("input", event.target).filter((field) => field.value !== field.defaultValue);
  await send("PATCH", `${api}/site`, Object.fromEntries(changed.map((field) => [field.name, field.valueAsNumber])));
  location.reload();
});

$("#daylight").addEventListener("change", load);
document.addEventListener("refreshed", follow);
follow();
