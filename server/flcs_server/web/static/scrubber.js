// The time-lapse: a slider over the frames, and the readings of the one that is shown.

import { $, element, get } from "./page.js";
import { area, chroma, figure, nearest, percent, regionName, when } from "./site.js";
import { pause, Stage } from "./stage.js";

const FRAME_MS = 90;
const slider = $("#scrubber");
const stage = new Stage($("#stage"), describe);
let frames = [];
let playing;

function reading(row) {
  const sure = row.label === "unknown" ? "" : `, ${Math.round(100 * row.confidence)}% sure`;
  const label = row.label ? [element("small", {}, row.label + sure)] : [];
  const cells = [percent(row.canopy_cover), area(row), chroma(row.gcc), chroma(row.rcc)];
  const name = element("td", {}, regionName(row.region), ...label);
  return element("tr", {}, name, ...cells.map((cell) => element("td", {}, cell)));
}

async function describe({ id }) {
  const frame = await get(`/api/frames/${id}`);
  $("#readings").replaceChildren(...frame.traits.map(reading));
  $(".readings").classList.toggle("scaled", frame.traits.some((row) => row.area_cm2 !== null));
  $("#left-out").hidden = !frame.light || frame.light === "day";
  $("#left-out").textContent = `This frame is ${frame.light}, so the charts leave it out.`;
  $("#facts").textContent = `${frame.width} × ${frame.height}, sent as ${figure(frame.bytes)} bytes`;
  $("#frame-file").href = `/api/frames/${id}.png?wait=true`;
}

function go(index) {
  slider.value = index;
  const frame = frames[slider.value];
  if (!frame) return undefined;
  $("#when").textContent = when(frame.time);
  $("#position").textContent = `${Number(slider.value) + 1} of ${figure(frames.length)}`;
  slider.setAttribute("aria-valuetext", when(frame.time));
  document.dispatchEvent(new CustomEvent("scrubbed", { detail: frame.time }));
  return stage.show(frame, nearest(frames.filter((other) => other.ready), frame.time));
}

export function stop() {
  playing = undefined;
  $("#play").setAttribute("aria-pressed", false);
}

/** Frames that would have to be rebuilt are passed over. */
async function play() {
  const run = (playing = {});
  $("#play").setAttribute("aria-pressed", true);
  const following = (after) => frames.findIndex((frame, index) => index > after && frame.ready);
  let index = following(following(slider.value) < 0 ? -1 : slider.value);
  try {
    for (; index >= 0 && playing === run; index = following(index)) await Promise.all([go(index), pause(FRAME_MS)]);
  } finally {
    if (playing === run) stop();
  }
}

function seek(index) {
  stop();
  return go(index);
}

export const seekTime = (time) => seek(frames.indexOf(nearest(frames, time)));

/** The slider stays on its time or, if it was at the end, goes on to the newest frame. */
export function setFrames(timeline) {
  const current = frames[slider.value];
  const following = current === frames.at(-1);
  frames = timeline.frames;
  slider.max = Math.max(frames.length - 1, 0);
  $("#thinned").hidden = timeline.complete;
  $("#no-frames").hidden = frames.length > 0;
  $("#player").hidden = !frames.length;
  if (!frames.length) $("#readings").replaceChildren();
  return go(following ? slider.max : frames.indexOf(nearest(frames, current.time)));
}

slider.addEventListener("input", () => seek(slider.value));
$("#back").addEventListener("click", () => seek(Number(slider.value) - 1));
$("#forward").addEventListener("click", () => seek(Number(slider.value) + 1));
$("#play").addEventListener("click", () => (playing ? stop() : play()));
