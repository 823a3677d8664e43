// Edits, each of which is one call that can be undone, and the message that reports an edit or a failure.

import { $, pause, prose } from "./dom.js";
import { refresh } from "./live.js";

const DOUBLE_TAP_MS = 700;
const FINGER_PX = 24;

const [toast, undoButton] = [$("#toast"), $("#toast-undo")];
const done = [];
let acting = false;
let firstTap;

/** The message stays until it is closed or replaced. `tone` is "good" or "bad". */
export function say(text, tone, undoable = false) {
  toast.className = `notice ${tone}`;
  $("p", toast).replaceChildren(...prose(text));
  undoButton.hidden = !undoable;
  toast.hidden = false;
}

export function hush() {
  if (toast.classList.contains("bad")) toast.hidden = true;
}

/** Report an edit that has been made. `undo` is the call that takes it back. */
export async function edited(words, undo) {
  done.push({ words, undo });
  say(words, "good", true);
  await refresh();
}

/** For an edit that removes a row. The next row moves under the finger, so a tap that follows at once is ignored. */
export async function once(act) {
  if (acting) return;
  acting = true;
  try {
    await act();
    await pause(DOUBLE_TAP_MS);
  } finally {
    acting = false;
  }
}

/** The second tap may also land on a link that has moved there, or on the message's Undo. */
function ignoreSecondTap(event) {
  if (!acting) {
    firstTap = event;
  } else if (event.detail && Math.hypot(event.x - firstTap.x, event.y - firstTap.y) < FINGER_PX) {
    event.preventDefault();
    event.stopPropagation();
  }
}

addEventListener("click", ignoreSecondTap, { capture: true });

/** An undo that did not reach the server can be tried again. */
export async function undoLast() {
  if (!done.length || undoButton.disabled) return;
  undoButton.disabled = true;
  const last = done.pop();
  try {
    await last.undo();
    say(`Undone.${done.length ? ` Before that: ${done.at(-1).words}` : ""}`, "good", done.length > 0);
  } catch (error) {
    if (!error.status) done.push(last);
    say(`Not undone. ${error.message}`, "bad", !error.status);
  }
  await refresh();
  undoButton.disabled = false;
}
