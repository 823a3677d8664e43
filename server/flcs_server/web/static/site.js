// The node that this page shows, and numbers and times in words. Times are in the site's standard time.

import { $ } from "./page.js";

export const DAY = 86_400;
export const api = `/api/nodes/${$("#node").dataset.name}`;

const offset = Number($("#node").dataset.utcOffset) * 3600;
const wallClock = (seconds) => new Date((seconds + offset) * 1000);
const words = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium", timeStyle: "short", timeZone: "UTC" });

export const when = (seconds) => words.format(wallClock(seconds));

/** As date fields and Plotly write a time: with no zone. */
export const toLocal = (seconds) => wallClock(seconds).toISOString().slice(0, 19);
export const fromLocal = (text) => Date.parse(`${text}Z`) / 1000 - offset;
export const iso = (seconds) => (seconds === undefined ? undefined : new Date(seconds * 1000).toISOString());

export const percent = (share) => `${(100 * share).toFixed(1)}%`;
export const chroma = (value) => value?.toFixed(3) ?? "–";
export const figure = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
export const area = (row) => (row.area_cm2 === null ? "–" : `${figure(row.area_cm2)} cm²`);
export const regionName = (name) => name || "Whole frame";

export function nearest(frames, time) {
  const closer = (best, frame) => (!best || Math.abs(frame.time - time) < Math.abs(best.time - time) ? frame : best);
  return frames.reduce(closer, undefined);
}
