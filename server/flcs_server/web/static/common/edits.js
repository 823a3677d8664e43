// Edits, each of which is one call that can be undone, and the message that reports an edit or a failure.

import { $, pause, prose } from "./dom.js";
import { refresh } from "./live.js";

const DOUBLE_TAP_MS = 700;
const FINGER_PX = 24;

const [toast, undoButton] = [$("#toast"), $("#toast-undo")];
const done = [];
let acting = false;
let lastTap;
let shielded;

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

/** What is tapped may give way to another control, such as Undo. So a second tap on that spot is briefly ignored. */
export async function shield(act) {
  const tap = (shielded = lastTap);
  try {
    await act();
    await pause(DOUBLE_TAP_MS);
  } finally {
    if (shielded === tap) shielded = undefined;
  }
}

function noteTap(event) {
  if (shielded && event.detail && Math.hypot(event.x - shielded.x, event.y - shielded.y) < FINGER_PX) {
    event.preventDefault();
    event.stopPropagation();
  } else {
    [lastTap, shielded] = [event, undefined];
  }
}

addEventListener("click", noteTap, { capture: true });

/** For an edit that removes a row. The next row takes its place and its focus, so it cannot be removed at once. */
export async function once(act) {
  if (acting) return;
  acting = true;
  await shield(act).finally(() => (acting = false));
}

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
