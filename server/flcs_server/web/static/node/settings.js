// The site's scale and time zone. A field follows the server until it is typed in.

import { Refusal, send } from "../common/api.js";
import { $, $$ } from "../common/dom.js";
import { edited } from "../common/edits.js";
import { api, decimal, site } from "./site.js";

const form = $("#site");
const typed = new Set();

const WORDS = {
  width_cm: (width) => (width === null ? "The view now has no scale." : `The view is now ${width} cm wide.`),
  utc_offset: (hours) => `Times are now UTC${hours ? `${hours > 0 ? "+" : ""}${hours}` : ""}.`,
};

export function mirror() {
  for (const field of $$("input", form)) if (!typed.has(field.name)) field.value = site()[field.name] ?? "";
}

export async function changeSite(changes) {
  const names = Object.keys(changes);
  const before = Object.fromEntries(names.map((name) => [name, site()[name]]));
  await send("PATCH", `${api}/site`, changes);
  for (const name of names) typed.delete(name);
  const words = names.map((name) => WORDS[name](changes[name])).join(" ");
  await edited(words, () => send("PATCH", `${api}/site`, before));
}

form.addEventListener("input", ({ target }) => typed.add(target.name));
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (!typed.size) throw new Refusal("Nothing has been changed.");
  const read = ({ value, required }) => (value.trim() || required ? decimal(value) : null);
  await changeSite(Object.fromEntries([...typed].map((name) => [name, read(form.elements[name])])));
});
