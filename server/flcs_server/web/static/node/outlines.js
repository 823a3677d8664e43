// Draws regions over the picture. Points are fractions of the frame, from its top left.

import { $, morphChildren, shape } from "../common/dom.js";

const LETTER_PX = 7;
const canvas = $("#outlines");

function maskImage(mask) {
  const href = `data:image/png;base64,${mask}`;
  return shape("image", { href, width: "100%", height: "100%", preserveAspectRatio: "none" });
}

/** A name that is too long for its region gives way to the cell's place, or else is cut short. */
function label({ name, cell }, corners) {
  const [across, down] = [0, 1].map((axis) => corners.map((corner) => corner[axis]));
  const [left, right, top, bottom] = [across, down].flatMap((all) => [Math.min(...all), Math.max(...all)]);
  const room = Math.floor((right - left) / LETTER_PX);
  const place = (cell ?? name).match(/(?:^| )([A-Z]+\d+)$/)?.[1];
  const short = cell && room > 4 ? undefined : place;
  const text = name.length <= room ? name : (short ?? `${name.slice(0, Math.max(room - 1, 1))}…`);
  const size = Math.min(12, (1.5 * (right - left)) / text.length);
  return shape("text", { x: (left + right) / 2, y: Math.min(top + 12, (top + bottom) / 2), "font-size": size }, text);
}

/** `preview` has the `polygons` or the `mask` of a draft. */
export function drawOutlines(regions, { polygons = [], mask } = {}) {
  const { width, height } = canvas.getBoundingClientRect();
  const placed = (points) => points.map(([x, y]) => [x * width, y * height]);
  const outline = (points) => shape("polygon", { points: placed(points).join(" ") });
  const saved = regions.flatMap((region) => {
    return region.mask ? [maskImage(region.mask)] : [outline(region.polygon), label(region, placed(region.polygon))];
  });
  const draft = shape("g", { class: "draft" }, ...polygons.map(outline), ...(mask ? [maskImage(mask)] : []));
  morphChildren(canvas, [draft, ...saved]);
}
