// The fleet's search box.

import { $, $$ } from "./page.js";

function filter() {
  const wanted = $("#search").value.trim().toLowerCase();
  for (const card of $$(".node")) card.hidden = !card.dataset.name.toLowerCase().includes(wanted);
  $("#no-match").hidden = !wanted || Boolean($(".node:not([hidden])"));
}

$("#search").addEventListener("input", filter);
document.addEventListener("refreshed", filter);
