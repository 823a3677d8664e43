// What every page uses: calls to the API, building elements, and keeping the server's HTML up to date.

const REFRESH_MS = 15_000;

export const $ = (selector, root = document) => root.querySelector(selector);
export const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];

/** A failure that the user can act on. Thrown anywhere, it appears at the foot of the page. */
export class Refusal extends Error {}

/** An element. Strings among the children stay text. */
export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Mark one of a group's buttons as chosen. */
export function press(group, chosen) {
  for (const button of $$("button", group)) button.setAttribute("aria-pressed", button === chosen);
}

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** A failure is thrown with the server's own words. */
export async function request(url, options) {
  const answer = await fetch(url, options).catch(() => {
    throw new Refusal("The server does not answer. What you see may be out of date.");
  });
  if (answer.status === 401) location.reload();
  if (answer.ok) return answer;
  const { detail } = await answer.json().catch(() => ({}));
  throw new Refusal(detail ?? `The server failed (${answer.status}). Its log has the cause.`);
}

export const get = async (path, query) => (await request(address(path, query))).json();

export function send(method, url, body) {
  return request(url, { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
}

let toastTimer;

function toast(text) {
  Object.assign($("#toast"), { textContent: text, hidden: false });
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => ($("#toast").hidden = true), REFRESH_MS + 1000);
}

/** Make `old` like `fresh`, touching only what differs, so that pictures and focus stay. */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName !== fresh.nodeName || !old.attributes) return old.replaceWith(fresh);
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  const [had, wanted] = [[...old.childNodes], [...fresh.childNodes]];
  wanted.forEach((child, index) => (had[index] ? morph(had[index], child) : old.append(child)));
  for (const extra of had.slice(wanted.length)) extra.remove();
}

/** Bring the parts marked data-live up to date, then tell the page's own script. */
export async function refresh() {
  const answer = await request(location.href);
  const fresh = new DOMParser().parseFromString(await answer.text(), "text/html");
  if (fresh.body.dataset.page !== document.body.dataset.page) return location.reload();
  for (const part of $$("[data-live]")) morph(part, fresh.getElementById(part.id));
  document.dispatchEvent(new Event("refreshed"));
}

addEventListener("unhandledrejection", (event) => {
  toast(event.reason.message);
  if (event.reason instanceof Refusal) event.preventDefault();
});

document.addEventListener("click", async ({ target }) => {
  $("#toast").hidden = true;
  if (!target.dataset.dismiss) return;
  await send("POST", `/api/alerts/${target.dataset.dismiss}/dismiss`);
  await refresh();
});

if ($("[data-live]")) {
  const whileVisible = () => document.hidden || refresh();
  setInterval(whileVisible, REFRESH_MS);
  document.addEventListener("visibilitychange", whileVisible);
}
