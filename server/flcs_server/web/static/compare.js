// Two dates side by side. Each side takes the frame nearest to its time, from the node's whole history.

import { $, $$, get } from "./page.js";
import { api, chroma, DAY, fromLocal, iso, nearest, percent, toLocal, when } from "./site.js";
import { Stage } from "./stage.js";

class Side {
  constructor(root) {
    this.field = $("input", root);
    this.summary = $("figcaption", root);
    this.stage = new Stage($(".stage", root), (frame) => this.describe(frame));
    for (const source of [this.field, $("#daylight")]) {
      source.addEventListener("change", () => this.field.validity.valid && this.load());
    }
  }

  async load() {
    const asked = this.field.value;
    const query = { time: iso(fromLocal(asked)), daylight: $("#daylight").checked };
    const frame = await get(`${api}/nearest`, query);
    if (asked === this.field.value) await this.stage.show(frame);
  }

  async describe({ id, time }) {
    const [whole] = (await get(`/api/frames/${id}`)).traits;
    const traits = whole ? ` · cover ${percent(whole.canopy_cover)} · GCC ${chroma(whole.gcc)}` : "";
    this.summary.textContent = when(time) + traits;
    Object.assign(this, { time, whole });
    describeChange();
  }
}

const sides = $$(".pair figure").map((root) => new Side(root));

function describeChange() {
  const [before, after] = sides.toSorted((one, other) => one.time - other.time);
  const hours = (after.time - before.time) / 3600;
  const points = 100 * (after.whole?.canopy_cover - before.whole?.canopy_cover);
  const apart = hours < 48 ? `${hours.toFixed(1)} hours` : `${(hours / 24).toFixed(0)} days`;
  const change = `Canopy cover ${points < 0 ? "fell" : "rose"} by ${Math.abs(points).toFixed(1)} points in ${apart}.`;
  $("#change").textContent = Number.isNaN(points) ? "" : change;
}

/** At first the newest frame stands beside the oldest that was taken at its time of day, for like light. */
export function open(frames) {
  if (!frames.length || sides[0].field.value) return undefined;
  const last = frames.at(-1).time;
  const days = Math.floor((last - frames[0].time) / DAY);
  const times = [days ? nearest(frames, last - days * DAY).time : frames[0].time, last];
  sides.forEach((side, index) => (side.field.value = toLocal(times[index]).slice(0, 16)));
  return Promise.all(sides.map((side) => side.load()));
}
