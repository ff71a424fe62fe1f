/** What the client keeps in the browser's storage, which may be forbidden or full. */

/** @import { Outgoing } from "./outbox.js" */
/** @import { Writer } from "./sign-in.js" */
import { randomId } from "./random.js";

/**
 * @typedef {object} SavedMessage A message in the browser's storage.
 * @property {string} id
 * @property {string} content
 * @property {number} fileCount
 * @property {Outgoing["choices"]} choices
 * @property {Writer} writer
 * @property {number} writtenAt
 * @property {Outgoing["stage"]} stage
 * @property {string | null} sessionId Null for a new chat to which nothing has been sent.
 * @property {string} [tab] The client that held it last.
 * @property {number} [heldUntil] Until then, no other client takes it over.
 */

/** A hidden tab's timers may fire only once a minute, and it must still renew its lease in time. */
const LEASE_MS = 90_000;
const RENEW_MS = 10_000;
const KEEP_MS = 30 * 86_400_000;

/**
 * Unsent messages in `localStorage`, with their files in IndexedDB. A client holds a lease on those that it is
 * sending, so that another tab takes them over only when that client is gone.
 */
export class SavedMessages {
  #prefix;
  #tab = randomId();
  /** @type {Set<string>} */
  #held = new Set();
  /** @type {AbortController | null} Aborting it ends the renewal of leases. */
  #renewal = null;

  /** @param {string} base */
  constructor(base) {
    this.#prefix = `hal-unsent:${base}:`;
  }

  /** @param {string} id @returns {SavedMessage | null} */
  read(id) {
    try {
      const saved = JSON.parse(stored(this.#prefix + id) ?? "null");
      return saved?.id === id && saved.writer ? saved : null;
    } catch {
      return null;
    }
  }

  /** The messages that no client holds, oldest first. Those that are past keeping are removed. */
  unheld() {
    const all = this.#all();
    const isKept = (/** @type {SavedMessage} */ { writtenAt }) => Date.now() - writtenAt < KEEP_MS;
    for (const saved of all) if (!isKept(saved)) this.remove(saved.id);
    return all
      .filter((saved) => isKept(saved) && (saved.heldUntil ?? 0) < Date.now())
      .sort((a, b) => a.writtenAt - b.writtenAt);
  }

  /** Save a message under this client's lease. @param {SavedMessage} saved @returns {boolean} Whether it fitted. */
  hold(saved) {
    if (!this.#write({ ...saved, tab: this.#tab, heldUntil: Date.now() + LEASE_MS })) return false;
    this.#held.add(saved.id);
    if (this.#renewal) return true;
    const { signal } = (this.#renewal = new AbortController());
    const timer = setInterval(() => this.#lease(this.#held, Date.now() + LEASE_MS), RENEW_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
    addEventListener("pagehide", () => this.#lease(this.#held, 0), { signal });
    return true;
  }

  /** @param {string} id */
  holds(id) {
    return this.read(id)?.tab === this.#tab;
  }

  /** @param {string} id */
  release(id) {
    if (this.#held.delete(id)) this.#lease([id], 0);
    if (this.#held.size) return;
    this.#renewal?.abort();
    this.#renewal = null;
  }

  /** @param {string} id */
  remove(id) {
    if (this.read(id)?.fileCount) withFiles((files) => files.delete(id));
    store(this.#prefix + id, null);
    this.release(id);
  }

  /** @param {string} sessionId */
  removeChat(sessionId) {
    for (const saved of this.#all()) if (saved.sessionId === sessionId) this.remove(saved.id);
  }

  /** @param {string} id @param {File[]} attachments */
  saveFiles(id, attachments) {
    withFiles((files) => files.put(attachments, id));
  }

  /** @param {string} id @returns {Promise<File[] | undefined>} */
  files(id) {
    return withFiles((files) => files.get(id));
  }

  #all() {
    const keys = Object.keys(browserStorage() ?? {}).filter((key) => key.startsWith(this.#prefix));
    return keys.flatMap((key) => this.read(key.slice(this.#prefix.length)) ?? []);
  }

  /** @param {Iterable<string>} ids @param {number} heldUntil */
  #lease(ids, heldUntil) {
    for (const id of ids) {
      const saved = this.read(id);
      if (saved?.tab === this.#tab) this.#write({ ...saved, heldUntil });
    }
  }

  /** @param {SavedMessage} saved */
  #write(saved) {
    return store(this.#prefix + saved.id, JSON.stringify(saved));
  }
}

/** A browser may forbid storage. */
function browserStorage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

/** @param {string} key */
export function stored(key) {
  return browserStorage()?.getItem(key) ?? null;
}

/** @param {string} key @param {string | null} value @returns {boolean} False if storage is forbidden or full. */
export function store(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, value);
    return true;
  } catch {
    return false;
  }
}

/**
 * Make one request of the IndexedDB store of saved messages' files. A failure gives undefined.
 * @template Result @param {(files: IDBObjectStore) => IDBRequest<Result>} ask
 * @returns {Promise<Result | undefined>}
 */
async function withFiles(ask) {
  /** @template Value @param {IDBRequest<Value>} request @returns {Promise<Value>} */
  const resultOf = (request) =>
    new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));
  try {
    const opening = indexedDB.open("hal-unsent");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    const database = await resultOf(opening);
    const request = ask(database.transaction("files", "readwrite").objectStore("files"));
    database.close(); // It waits for the transaction.
    return await resultOf(request);
  } catch {
    return undefined;
  }
}
