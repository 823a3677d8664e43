// Zoom, pan and full screen. A zoomed picture scrolls, so a finger and the keys pan it as they do a page.

import { $, $$, onButton } from "../common/dom.js";
import { adjust, go, viewed } from "../common/view.js";

const MOST = 8;
const DRAG_PX = 5;
const viewer = $(".viewer");
const placed = new Map();

const zoom = () => Math.min(Math.max(Number(viewed("zoom")) || 1, 1), MOST);
const centre = () => ["x", "y"].map((axis) => Number(viewed(axis) ?? 0.5));
const position = (screen) => `${screen.scrollLeft} ${screen.scrollTop}`;

export function mirror() {
  const [x, y] = centre();
  viewer.style.setProperty("--zoom", zoom());
  viewer.classList.toggle("zoomed", zoom() > 1);
  viewer.classList.toggle("full", Boolean(viewed("full")));
  $("#full").setAttribute("aria-pressed", Boolean(viewed("full")));
  if (document.fullscreenElement && !viewed("full")) document.exitFullscreen();
  for (const screen of $$(".screen")) place(screen, x, y);
}

function place(screen, x, y) {
  const left = x * screen.scrollWidth - screen.clientWidth / 2;
  const top = y * screen.scrollHeight - screen.clientHeight / 2;
  if (Math.hypot(left - screen.scrollLeft, top - screen.scrollTop) > 2) screen.scrollTo(left, top);
  placed.set(screen, position(screen));
}

function zoomBy(factor) {
  const wanted = Math.min(zoom() * factor, MOST);
  adjust(wanted > 1.01 ? { zoom: Number(wanted.toFixed(2)) } : { zoom: undefined, x: undefined, y: undefined });
}

function scrolled({ target: screen }) {
  if (zoom() === 1 || placed.get(screen) === position(screen)) return;
  const x = (screen.scrollLeft + screen.clientWidth / 2) / screen.scrollWidth;
  const y = (screen.scrollTop + screen.clientHeight / 2) / screen.scrollHeight;
  adjust({ x: x.toFixed(4), y: y.toFixed(4) });
}

/** A drag with the mouse pans, and is then no click. */
function panByMouse(screen) {
  let travelled = 0;
  screen.addEventListener("pointerdown", () => (travelled = 0));
  screen.addEventListener("click", (event) => event.detail && travelled > DRAG_PX && event.stopPropagation(), true);
  screen.addEventListener("pointermove", ({ pointerType, buttons, target, movementX, movementY }) => {
    if (zoom() === 1 || pointerType !== "mouse" || !buttons || target.closest(".corner")) return;
    travelled += Math.hypot(movementX, movementY);
    screen.scrollBy(-movementX, -movementY);
  });
}

for (const screen of $$(".screen")) {
  panByMouse(screen);
  screen.addEventListener("scroll", scrolled);
  screen.addEventListener("wheel", (event) => {
    if (!event.ctrlKey) return; // A pinch on a touchpad comes as this too.
    event.preventDefault();
    zoomBy(Math.exp(-event.deltaY / 300));
  });
}

const leaveFull = () => viewed("full") && adjust({ full: undefined });

onButton($("#zoom"), ({ value }) => zoomBy(Number(value)));
$("#full").addEventListener("click", () => {
  if (viewed("full")) return leaveFull();
  go({ full: 1 });
  // The viewer fills the window in any case, which is all that an iPhone allows.
  if (document.fullscreenEnabled) document.documentElement.requestFullscreen();
});
document.addEventListener("fullscreenchange", () => document.fullscreenElement || leaveFull());
document.addEventListener("keydown", ({ key }) => key === "Escape" && leaveFull());
