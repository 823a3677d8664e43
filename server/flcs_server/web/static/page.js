// What every page does: it reports failures, dismisses alerts, undoes edits and keeps itself up to date.

import { Refusal, send } from "./common/api.js";
import { $ } from "./common/dom.js";
import { edited, hush, once, say, undoLast } from "./common/edits.js";
import { refresh, schedule } from "./common/live.js";

async function dismiss({ dismiss: id, title }) {
  await send("POST", `/api/alerts/${id}/dismiss`);
  await edited(`Dismissed “${title}”.`, () => send("POST", `/api/alerts/${id}/reopen`));
}

addEventListener("unhandledrejection", (event) => {
  say(event.reason.message, "bad");
  if (event.reason instanceof Refusal) event.preventDefault();
});

// A page that Back brings from memory may be one that its reader has signed out of.
addEventListener("pagehide", () => (document.body.hidden = true));
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

document.addEventListener("viewed", hush);
document.addEventListener("click", ({ target }) => target.dataset.dismiss && once(() => dismiss(target.dataset)));
$("#toast-undo").addEventListener("click", undoLast);
$("#toast-close").addEventListener("click", () => ($("#toast").hidden = true));

if ($("[data-live]")) {
  schedule();
  addEventListener("online", refresh);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
