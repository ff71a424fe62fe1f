/** The unsent reply of each chat. It outlasts a change of chat, a reload and a new sign-in, within its tab. */

const PREFIX = `hal-draft:${location.pathname}:`;

/** @typedef {{text: string, id: string}} Draft The id lasts as long as the text, so sending again posts it once. */

export class Drafts {
  /** @type {Map<string, Draft>} A browser may forbid storage, and then a draft lasts as long as the page. */
  #drafts = new Map();
  #prefix;

  /** @param {import("./types.js").Person} writer */
  constructor({ id, tenant }) {
    this.#prefix = PREFIX + JSON.stringify([tenant, id]);
  }

  /** @param {string} chat @returns {Draft} */
  read(chat) {
    const stored = withStorage((storage) => JSON.parse(storage.getItem(this.#prefix + chat) ?? "null"));
    return this.#drafts.get(chat) ?? stored ?? { text: "", id: randomId() };
  }

  /** @param {string} chat @param {string} text */
  write(chat, text) {
    const [key, draft] = [this.#prefix + chat, { text, id: randomId() }];
    this.#drafts.set(chat, draft);
    withStorage((storage) => (text ? storage.setItem(key, JSON.stringify(draft)) : storage.removeItem(key)));
  }
}

/** Pages on plain http have no `crypto.randomUUID`. */
function randomId() {
  return crypto.getRandomValues(new Uint32Array(4)).join("-");
}

export function forgetDrafts() {
  withStorage((storage) => Object.keys(storage).forEach((key) => key.startsWith(PREFIX) && storage.removeItem(key)));
}

/** @template T @param {(storage: Storage) => T} action */
function withStorage(action) {
  try {
    return action(sessionStorage);
  } catch {
    return null;
  }
}
