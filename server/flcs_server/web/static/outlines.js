// Draws regions over the picture. Points are fractions of the frame, from its top left.

import { $ } from "./page.js";
import { api } from "./site.js";

export const canvas = $("#outlines");

function shape(tag, attributes, ...children) {
  const made = document.createElementNS(canvas.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export function pointAt({ clientX, clientY }) {
  const box = canvas.getBoundingClientRect();
  const within = (share) => Number(Math.min(Math.max(share, 0), 1).toFixed(5));
  return [within((clientX - box.left) / box.width), within((clientY - box.top) / box.height)];
}

/** `draft` has `points` with handles, and `polygons` to preview. */
export function draw(regions, draft) {
  const { width, height } = canvas.getBoundingClientRect();
  const place = ([x, y]) => [x * width, y * height];
  const outline = (points) => shape("polygon", { points: points.map(place).join(" ") });
  const saved = regions.flatMap(({ id, name, polygon }) => {
    if (!polygon) {
      const href = `${api}/regions/${id}/mask.png`;
      return [shape("image", { href, width, height, preserveAspectRatio: "none" })];
    }
    const across = polygon.map(([x]) => x * width);
    const [left, right] = [Math.min(...across), Math.max(...across)];
    const y = Math.min(...polygon.map(([, down]) => down * height)) + 14;
    const label = shape("text", { x: (left + right) / 2, y, "font-size": 12 }, name);
    return right - left > 6 * name.length ? [outline(polygon), label] : [outline(polygon)];
  });
  const handles = (draft?.points ?? []).map(place).map(([cx, cy], index) => {
    return shape("circle", { cx, cy, r: 6, "data-corner": index });
  });
  const preview = (draft?.polygons ?? []).map(outline);
  canvas.replaceChildren(...saved, shape("g", { class: "draft" }, ...preview, ...handles));
}
