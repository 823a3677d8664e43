// Keeps the server's HTML up to date, and says so while it cannot.

import { forget, Refusal, request } from "./api.js";
import { $, $$, morph, tell } from "./dom.js";

const REFRESH_MS = 15_000;
const SOON_MS = 2000;

let timer;
let latest;

/** Look again sooner while the server is away, or at work on something that the page shows. */
export function schedule() {
  clearTimeout(timer);
  const soon = !$("#offline").hidden || $("[data-working]");
  timer = setTimeout(() => document.hidden || refresh(), soon ? SOON_MS : REFRESH_MS);
}

/** Bring the parts marked data-live up to date, then tell the page's own script. */
export async function refresh() {
  const call = (latest = {});
  try {
    const html = await (await request(location.pathname)).body.text();
    if (call !== latest) return;
    const fresh = new DOMParser().parseFromString(html, "text/html");
    if (fresh.body.dataset.page !== document.body.dataset.page) return location.reload();
    for (const part of $$("[data-live]")) morph(part, fresh.getElementById(part.id));
    tell($("#offline"), "");
    forget();
    document.dispatchEvent(new Event("refreshed"));
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
    tell($("#offline"), `${error.message} This page may be out of date. Trying again.`);
  } finally {
    schedule();
  }
}
