// The fleet's search box.

import { $, $$ } from "./common/dom.js";
import { adjust, viewed } from "./common/view.js";

const search = $("#search");

function draw() {
  search.value = viewed("find") ?? "";
  const wanted = search.value.trim().toLowerCase();
  for (const card of $$(".node")) card.hidden = !card.dataset.name.toLowerCase().includes(wanted);
  $("#no-match").hidden = !wanted || Boolean($(".node:not([hidden])"));
}

search.addEventListener("input", () => adjust({ find: search.value || undefined }));
for (const event of ["viewed", "refreshed"]) document.addEventListener(event, draw);
draw();
