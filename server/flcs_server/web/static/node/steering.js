// The camera's settings, which the node takes at its next contact, and a picture on request.

import { send } from "../common/api.js";
import { $ } from "../common/dom.js";
import { edited, say } from "../common/edits.js";
import { refresh } from "../common/live.js";
import { api } from "./site.js";

const form = $("#steer");
const { key, text } = form.elements;
const nodes = [$("#node").dataset.name];
const configure = (name, value) => send("PATCH", "/api/settings", { nodes, set: { [name]: value } });
const hint = () => (text.placeholder = key.selectedOptions[0].dataset.example);

/** A value of null gives the key back to the node's own file. */
async function change(name, value) {
  const before = JSON.parse($("#steered").dataset.wanted)[name] ?? null;
  await configure(name, value);
  const words = value === null ? `The node is to use its own ${name}.` : `The node is to use ${name} ${value}.`;
  await edited(words, () => configure(name, before));
}

hint();
key.addEventListener("change", hint);
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await change(key.value, text.value.trim());
  text.value = "";
});

$("#steered").addEventListener("click", async ({ target }) => {
  if (target.dataset.unset) await change(target.dataset.unset, null);
  if (target.id !== "snap") return;
  await send("POST", `${api}/snap`);
  say("The node takes a picture now if it is connected, or else at its next contact.", "good");
  await refresh();
});
