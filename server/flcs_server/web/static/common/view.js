// The view's state, which lives in the address, so that Reload, Back and a shared link all show the same.

const WRITE_MS = 350; // Browsers limit how often the address may change.

let state = new URLSearchParams(location.search);
let resting;

const write = (how) => history[how](null, "", `${state}` ? `?${state}` : location.pathname);
const announce = () => document.dispatchEvent(new Event("viewed"));

/** A value of the view, or undefined. */
export const viewed = (name) => state.get(name) ?? undefined;
export const viewedAll = (name) => state.getAll(name);

function change(changes) {
  const before = `${state}`;
  for (const [name, value] of Object.entries(changes)) {
    state.delete(name);
    for (const one of [value ?? []].flat()) state.append(name, one);
  }
  state.sort();
  return `${state}` !== before;
}

function writeSoon() {
  if (resting || `${state}` === location.search.slice(1)) return;
  write("replaceState");
  resting = setTimeout(() => {
    resting = undefined;
    writeSoon();
  }, WRITE_MS);
}

/** Change the view, as a step that Back undoes. `undefined` removes a value. */
export function go(changes) {
  write("replaceState");
  if (change(changes)) write("pushState");
  announce();
}

/** Change the view without such a step, as a drag does. */
export function adjust(changes) {
  change(changes);
  writeSoon();
  announce();
}

addEventListener("popstate", () => {
  state = new URLSearchParams(location.search);
  announce();
});
