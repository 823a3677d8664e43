// Unsaved work. Each tool, and each region that is open in one, has its own draft, which the browser keeps.

import { api } from "./site.js";

const STEPS = 200;
const key = (tool, subject) => JSON.stringify([api, tool, subject]);

export const hasDraft = (tool, subject) => localStorage.getItem(key(tool, subject)) !== null;

/** It has `points`, the form's `fields`, and the regions that it will replace as they were `before`. */
export class Draft {
  /** `start` gives those three, if no draft is kept. */
  constructor(tool, subject, start) {
    this.key = key(tool, subject);
    Object.assign(this, JSON.parse(localStorage.getItem(this.key)) ?? { past: [], ...structuredClone(start) });
  }

  keep() {
    localStorage.setItem(this.key, JSON.stringify(this));
  }

  discard() {
    localStorage.removeItem(this.key);
  }

  /** A drag is one step, so all but its first move are `continued`. */
  setPoints(points, continued = false) {
    if (!continued) this.past = [...this.past, this.points].slice(-STEPS);
    this.points = points;
    this.keep();
  }

  undo() {
    this.points = this.past.pop() ?? this.points;
    this.keep();
  }
}
