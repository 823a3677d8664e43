// The range of dates, and whether nights are hidden. They rule the time-lapse, the charts and the downloads.

import { get } from "../common/api.js";
import { $, onButton, press, tell } from "../common/dom.js";
import { adjust, go, viewed } from "../common/view.js";
import { api, DAY, dayOf, fromLocal, iso, site } from "./site.js";

export const root = $("#period");
const fields = { from: $("#from"), to: $("#to") };

const typed = () => Object.keys(fields).some((name) => viewed(name) !== undefined);
const lastDays = () => Math.min(Math.max(Number(viewed("days")) || 0, 0), 10_000);

export const daylight = () => (viewed("nights") ? viewed("nights") === "hide" : site().daylight);

/** The range as the API takes it, or undefined if it ends before it begins. */
export function span() {
  if (!typed()) return lastDays() ? { since: iso(site().newest - lastDays() * DAY) } : {};
  const [since, last] = ["from", "to"].map((name) => fromLocal(`${viewed(name)}T00:00`));
  return since > last ? undefined : { since: iso(since), until: iso(last === undefined ? last : last + DAY) };
}

export async function timeline(range, lit = daylight()) {
  return range ? get(`${api}/timeline`, { ...range, daylight: lit }) : { frames: [], complete: true };
}

/** Why the time-lapse has no frame. */
export async function whyEmpty() {
  if (!site().newest) return "This node has no picture yet.";
  const { frames } = await timeline(span(), false);
  return frames.length ? "This range has only nights. Turn off Hide nights." : "There are no frames in this range.";
}

function fill(name, day) {
  if (fields[name].value !== day && fields[name] !== document.activeElement) fields[name].value = day;
}

export function mirror() {
  press($("#presets"), typed() ? "" : lastDays());
  $("#daylight").checked = daylight();
  tell($("#reversed"), !span() && "The range is empty: its first day comes after its last.");
  if (typed()) for (const name of Object.keys(fields)) fill(name, viewed(name) ?? "");
}

export const load = () => timeline(span(), false);

/** Under a preset, the fields say which days it covers. */
export function draw({ frames }) {
  if (typed()) return;
  fill("from", frames.length ? dayOf(frames[0].time) : "");
  fill("to", frames.length ? dayOf(frames.at(-1).time) : "");
}

onButton($("#presets"), ({ value }) => go({ days: Number(value) || undefined, from: undefined, to: undefined }));
$("#daylight").addEventListener("change", ({ target }) => go({ nights: target.checked ? "hide" : "show" }));
$("#range").addEventListener("focusout", () => setTimeout(mirror));
$("#range").addEventListener("change", () => {
  if (!Object.values(fields).every(({ validity }) => validity.valid)) return;
  (typed() ? adjust : go)({ days: undefined, from: fields.from.value, to: fields.to.value });
});
