// The region editor: polygons, a grid for a tray, a PhenoCam mask, and a line of known length for the scale.

import { canvas, draw, pointAt } from "./outlines.js";
import { $, $$, address, element, get, press, refresh, request, send, Refusal } from "./page.js";
import { api } from "./site.js";

const form = $("#draft");
const fields = form.elements;
const name = () => fields.label.value.trim().replace(/\s+/g, " ").normalize();
const grid = () => ({
  name: name(),
  rows: fields.rows.valueAsNumber,
  columns: fields.columns.valueAsNumber,
  corners: draft.points,
});

const TOOLS = {
  polygon: {
    hint: "Click or tap each corner on the picture. Drag a corner to move it.",
    corners: [3, Infinity],
    save: () => send("POST", `${api}/regions`, { name: name(), polygon: draft.points }),
  },
  grid: {
    hint: "Drag the four corners onto the corners of the tray.",
    corners: [4, 4],
    start: [[0.1, 0.1], [0.9, 0.1], [0.9, 0.9], [0.1, 0.9]],
    save: () => send("POST", `${api}/regions/grid`, grid()),
  },
  mask: {
    hint: "Choose a PhenoCam mask of the frame's size. Black is inside.",
    corners: [0, 0],
    save() {
      const url = address(`${api}/regions/mask`, { name: name(), drawn_on: fields.drawnOn.value });
      return request(url, { method: "POST", body: fields.mask.files[0] });
    },
  },
  scale: {
    hint: "Click or tap both ends of something of known length, at the height of the plants.",
    corners: [2, 2],
    save() {
      const [[x0, y0], [x1, y1]] = draft.points;
      const { width, height } = canvas.getBoundingClientRect();
      const share = Math.hypot(x1 - x0, ((y1 - y0) * height) / width);
      if (!share) throw new Refusal("The two ends are in one place. Drag them apart.");
      return send("PATCH", `${api}/site`, { width_cm: Number((fields.centimetres.value / share).toFixed(2)) });
    },
  },
};

export let regions = [];
let draft;
let dragged;

function redraw() {
  const editing = $(".viewer").dataset.view === "regions";
  const shown = editing || $("#show-regions").checked ? regions : [];
  const polygons = draft && (draft.cells ?? [draft.points]);
  draw(shown.filter(({ id }) => id !== draft?.region?.id), draft && { points: draft.points, polygons });
  $("#save").disabled = !draft || draft.points.length < TOOLS[draft.tool].corners[0];
}

/** The server lays the grid out, so the preview is what will be saved. */
async function previewGrid() {
  if (draft?.tool !== "grid" || !fields.rows.validity.valid || !fields.columns.validity.valid) return;
  const [asked, body] = [draft, { ...grid(), name: "preview" }];
  const cells = await (await send("POST", "/api/grid", body)).json();
  if (draft === asked) draft.cells = cells;
  redraw();
}

export function begin(tool, region) {
  draft = tool && { tool, region, points: structuredClone(region?.polygon ?? TOOLS[tool].start ?? []) };
  form.reset();
  form.hidden = !tool;
  fields.label.value = region?.name ?? "";
  $("#hint").textContent = TOOLS[tool]?.hint ?? "";
  press($("#tools"), $(`[data-tool="${tool}"]`));
  for (const part of $$("[data-tools]", form)) {
    part.hidden = !part.dataset.tools.split(" ").includes(tool);
    for (const input of $$("input", part)) input.disabled = part.hidden;
  }
  canvas.classList.toggle("drawing", Boolean(tool) && tool !== "mask");
  redraw();
  return previewGrid();
}

async function remove(doomed, words) {
  if (!confirm(`Remove ${words}? The frames stay.`)) return;
  await send("DELETE", doomed ? `${api}/regions/${doomed.id}` : `${api}/regions`);
  await refresh();
}

function listed(region) {
  const edit = element("button", { onclick: () => begin("polygon", region), hidden: !region.polygon }, "Edit");
  const drop = element("button", { onclick: () => remove(region, `“${region.name}”`) }, "Remove");
  return element("li", {}, element("span", {}, region.name), element("span", { className: "row" }, edit, drop));
}

export async function load() {
  const fresh = await get(`${api}/regions`);
  if (JSON.stringify(fresh) === JSON.stringify(regions)) return;
  regions = fresh;
  $("#region-list").replaceChildren(...regions.map(listed));
  $("#remove-all").hidden = regions.length < 2;
  $("#no-regions").hidden = regions.length > 0;
  redraw();
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { tool, region } = draft;
  const [kind, first] = tool === "grid" ? ["grid", `${name()} A1`.trim()] : ["region", name()];
  const taken = regions.some((other) => other.name === first && other.id !== region?.id);
  if (taken && !confirm(`Replace the ${kind} “${name()}”?`)) return;
  const saved = await (await TOOLS[tool].save()).json();
  const renamed = region && region.name !== name() && saved.some(({ id }) => id === region.id);
  if (renamed) await send("DELETE", `${api}/regions/${region.id}`);
  await begin();
  await refresh();
});

canvas.addEventListener("pointerdown", (event) => {
  if (!draft) return;
  dragged = event.target.dataset.corner;
  if (dragged === undefined && draft.points.length < TOOLS[draft.tool].corners[1]) {
    dragged = draft.points.push(pointAt(event)) - 1;
  }
  canvas.setPointerCapture(event.pointerId);
  redraw();
});

canvas.addEventListener("pointermove", (event) => {
  if (dragged === undefined || !draft) return;
  draft.points[dragged] = pointAt(event);
  draft.cells = undefined;
  redraw();
});

canvas.addEventListener("lostpointercapture", () => {
  dragged = undefined;
  return previewGrid();
});

$("#tools").addEventListener("click", ({ target }) => target.dataset.tool && begin(target.dataset.tool));
$("#cancel").addEventListener("click", () => begin());
$("#undo").addEventListener("click", () => (draft.points.pop(), redraw()));
$("#remove-all").addEventListener("click", () => remove(undefined, `all ${regions.length} regions`));
$("#show-regions").addEventListener("change", redraw);
for (const field of [fields.rows, fields.columns]) field.addEventListener("input", previewGrid);
new ResizeObserver(redraw).observe(canvas);
