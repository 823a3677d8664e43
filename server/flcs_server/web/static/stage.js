// Shows one frame at a time. However fast frames are asked for, one request is out, and it is for the latest.

import { $, request } from "./page.js";
import { when } from "./site.js";

const KEPT = 300;
const SETTLE_MS = 400;
const pictures = new Map();

/** A blob's address, or nothing while the server rebuilds the picture from its packets. */
async function picture(frame) {
  if (!pictures.has(frame.id)) {
    const answer = await request(`/api/frames/${frame.id}.jpg`);
    if (answer.status === 202) return undefined;
    pictures.set(frame.id, URL.createObjectURL(await answer.blob()));
  }
  if (pictures.size > KEPT) {
    const [[oldest, url]] = pictures;
    URL.revokeObjectURL(url);
    pictures.delete(oldest);
  }
  return pictures.get(frame.id);
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

export class Stage {
  #wanted;
  #busy;

  /** `describe` is awaited for each frame, whether or not its picture is at hand. */
  constructor(root, describe) {
    Object.assign(this, { root, describe, image: $("img", root), caption: $(".caption", root) });
  }

  /** `standIn` is a frame that is at hand, for as long as this one is not. */
  show(frame, standIn) {
    this.#wanted = { frame, standIn };
    this.#busy ??= this.#catchUp().finally(() => (this.#busy = undefined));
    return this.#busy;
  }

  async #catchUp() {
    for (let done; done !== this.#wanted; ) {
      const { frame, standIn } = (done = this.#wanted);
      let [url] = await Promise.all([frame.ready ? picture(frame) : pictures.get(frame.id), this.describe(frame)]);
      if (!url) {
        const note = standIn ? ` Meanwhile: ${when(standIn.time)}` : "";
        await this.#paint(standIn, standIn && (await picture(standIn)), `Rebuilding this frame.${note}`);
      }
      // Rebuilding is costly, so it waits until the hand has come to rest.
      for (let waited = 20; !url && done === this.#wanted; waited += 20) {
        await pause(20);
        if (waited % SETTLE_MS === 0) url = await picture(frame);
      }
      if (url) await this.#paint(frame, url, "");
    }
  }

  async #paint(frame, url, note) {
    this.root.classList.toggle("standing-in", Boolean(note));
    this.caption.textContent = note;
    if (!url) return;
    Object.assign(this.image, { src: url, alt: `The view on ${when(frame.time)}` });
    await this.image.decode();
    this.image.dataset.frame = frame.id;
    this.root.style.setProperty("--aspect", this.image.naturalWidth / this.image.naturalHeight);
  }
}
