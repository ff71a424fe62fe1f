/** Who is signed in: the token to send, and the writer to whom unsent messages belong. */

/** @import { Token } from "../hal-client.js" */
import { HalError } from "./errors.js";
import { checkedFetch } from "./http.js";
import { store, stored } from "./storage.js";

/**
 * @typedef {object} Writer The sign-in under which a message was written.
 * @property {string | null} user The user's key, once the server has named it. All guests count as one user.
 * @property {string | null} token A digest of the token, which stands in until then.
 */

export const SUBPROTOCOL = "hal.v1";
const GUEST = "guest";

export class SignIn {
  /** @type {Token} The token of the latest connection. */
  lastToken;
  /** @type {Writer} Messages share this object, so what is learnt about the sign-in holds for them too. */
  writer = { user: null, token: null };
  guest;
  #token;

  /** @param {Token | (() => Token | Promise<Token>)} token @param {GuestToken | null} guest */
  constructor(token, guest) {
    this.#token = token;
    this.guest = guest;
  }

  /** The token to send now. Without one, cookies are sent. */
  async credential() {
    const given = typeof this.#token === "function" ? await this.#token() : this.#token;
    const token = given || (await this.guest?.token());
    if (token && (token === SUBPROTOCOL || !/^[\w!#$%&'*+.^`|~-]+$/.test(token))) {
      throw new HalError(
        "UNAUTHORIZED",
        "A browser cannot send this token: it must have no spaces, = or /. Use hex or unpadded base64url.",
      );
    }
    return token;
  }

  /** Someone else may have signed in since the last connection. */
  reset() {
    if (this.#hasWriter) this.writer = { user: null, token: null };
  }

  /** Sign in as the same user as another client. @param {SignIn} other */
  copy(other) {
    this.#token = other.lastToken;
    this.guest = other.guest;
    this.writer = { ...other.writer };
  }

  /** Note the token of a new connection. It stands for the user until the server names them. @param {Token} token */
  use(token) {
    this.lastToken = token;
    if (this.#hasWriter) return;
    Object.assign(this.writer, { user: this.guest?.gave(token) ? GUEST : null, token: digest(token) });
  }

  /** The server could not be asked for a guest's token, but any guest in this browser is the same person. */
  assumeGuest() {
    if (!this.#hasWriter) this.writer.user = GUEST;
  }

  /** The server has named the user. @param {string} userKey */
  confirm(userKey) {
    const user = this.guest?.gave(this.lastToken) ? GUEST : userKey;
    if (this.writer.user && this.writer.user !== user) this.reset();
    Object.assign(this.writer, { user, token: digest(this.lastToken) });
  }

  /** Whether this writer is known to be the one who is signed in. @param {Writer} writer */
  isSame({ user, token }) {
    return user && this.writer.user ? user === this.writer.user : token !== null && token === this.writer.token;
  }

  get #hasWriter() {
    return Boolean(this.writer.user || this.writer.token);
  }
}

/** A guest's token, which the tabs of a browser share through `localStorage`. */
export class GuestToken {
  /** Whether the last attempt to get a token has not given one. */
  isWanted = false;
  #url;
  #key;
  /** @type {string | null} The latest token, for a browser that forbids storage. */
  #latest = null;
  /** @type {Set<Token>} */
  #given = new Set();
  /** @type {Promise<string> | null} */
  #asking = null;

  /** @param {string} base @param {string | undefined} tenant */
  constructor(base, tenant) {
    this.#url = `${base}/guest${tenant ? `?${new URLSearchParams({ tenant })}` : ""}`;
    this.#key = `hal-guest:${this.#url}`;
  }

  async token() {
    const known = stored(this.#key) ?? this.#latest;
    const token = known ?? (await (this.#asking ??= this.#askInTurn().finally(() => (this.#asking = null))));
    this.isWanted = false;
    this.#given.add((this.#latest = token));
    return token;
  }

  /** @param {Token} token */
  gave(token) {
    return this.#given.has(token);
  }

  /** Drop a token that the server has refused. @param {Token} token @returns {boolean} Whether it was a guest's. */
  forget(token) {
    if (this.#latest === token) this.#latest = null;
    if (this.gave(token) && stored(this.#key) === token) store(this.#key, null);
    return this.gave(token);
  }

  /** @param {Token} token @param {AbortSignal} signal @param {() => void} action Runs if another tab replaces it. */
  onReplaced(token, signal, action) {
    const check = () => (stored(this.#key) ?? token) !== token && action();
    if (this.gave(token)) addEventListener("storage", check, { signal });
  }

  /**
   * A tab sees another's write to storage only after a delay, so two that asked at once would become two guests.
   * Pages on plain http have no locks, and a browser that forbids storage refuses them.
   * @returns {Promise<string>}
   */
  async #askInTurn() {
    this.isWanted = true;
    const hasLocks = await navigator.locks?.query().catch(() => null);
    return hasLocks ? navigator.locks.request(this.#key, () => this.#ask()) : this.#ask();
  }

  /** @returns {Promise<string>} */
  async #ask() {
    const response = await checkedFetch(this.#url, { method: "POST" }).catch((error) => {
      if (!["NOT_FOUND", "FORBIDDEN"].includes(error.code)) throw error;
      const cause = error.code === "NOT_FOUND" ? "Set auth.guests." : error.message;
      throw new HalError("UNAUTHORIZED", `The server does not admit this guest. ${cause}`);
    });
    const { token } = await response.json();
    const first = stored(this.#key); // Another tab may have asked just before.
    if (!first) store(this.#key, token);
    return first ?? token;
  }
}

/**
 * The 32-bit FNV-1a hash of a token, which is too short to give the token away. Pages on plain http have no
 * `crypto.subtle`.
 * @param {Token} token
 */
function digest(token) {
  if (!token) return null;
  return String([...token].reduce((hash, char) => Math.imul(hash ^ char.charCodeAt(0), 0x1000193), 0x811c9dc5));
}
