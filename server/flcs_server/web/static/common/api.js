// Calls to the server. An answer is remembered until the page next refreshes, so that its parts agree.

const PATIENCE_MS = 30_000;
const answers = new Map();

/** A failure that the user can act on. `status` is the server's, if it answered. */
export class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export function address(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => value !== undefined && value !== "");
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

/** Gives the status and the whole body, as a blob. A failure is thrown in the server's own words. */
export async function request(url, options) {
  let answer, body;
  try {
    answer = await fetch(url, { signal: options?.body ? undefined : AbortSignal.timeout(PATIENCE_MS), ...options });
    body = await answer.blob();
  } catch {
    throw new Refusal("The server does not answer.");
  }
  if (answer.status === 401) location.reload();
  if (answer.ok) return { status: answer.status, body };
  const detail = body.type === "application/json" && (await json({ body })).detail;
  throw new Refusal(detail || `The server failed (${answer.status}). Its log has the cause.`, answer.status);
}

const json = async ({ body }) => (body.size ? JSON.parse(await body.text()) : undefined);

export function get(path, query) {
  const url = address(path, query);
  if (!answers.has(url)) {
    answers.set(url, request(url).then(json));
    answers.get(url).catch(() => answers.delete(url));
  }
  return answers.get(url);
}

export const forget = () => answers.clear();

/** A file is sent as it is, and anything else as JSON. */
export function send(method, url, body) {
  const asJson = { headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  return request(url, { method, ...(body instanceof Blob ? { body } : asJson) }).then(json);
}
