/** Requests to the engine's HTTP routes. Any failure is a `HalError`. */

/** @import { Token } from "../hal-client.js" */
/** @import { SignIn } from "./sign-in.js" */
/** @import { ToolAnswer } from "./tools.js" */
import { HalError, errorFrame } from "./errors.js";

/** A browser refuses `keepalive` requests that have over 64 KB in all. */
const KEEPALIVE_BYTES = 16_000;

export class Http {
  #base;
  #signIn;

  /** @param {string} base @param {SignIn} signIn */
  constructor(base, signIn) {
    this.#base = base;
    this.#signIn = signIn;
  }

  /** @param {string} path @param {RequestInit} init */
  async request(path, init) {
    const token = await this.#signIn.credential();
    try {
      return await this.fetch(path, init, token);
    } catch (error) {
      if (errorFrame(error).code !== "UNAUTHORIZED" || !this.#signIn.guest?.forget(token)) throw error;
      return this.fetch(path, init, await this.#signIn.credential());
    }
  }

  /** @param {string} path @param {RequestInit} init @param {Token} token */
  fetch(path, init, token) {
    const headers = new Headers(init.headers);
    if (token) headers.set("Authorization", `Bearer ${token}`);
    const credentials = token ? "same-origin" : "include";
    return checkedFetch(`${this.#base}/${path.replace(/^\//, "")}`, { credentials, ...init, headers });
  }

  /**
   * Send a browser tool's result. It goes by HTTP, where a refusal is known to be about this result, and where
   * it can still be sent after the tool has left the chat or the page.
   * @param {string} sessionId @param {ToolAnswer} answer
   */
  async postAnswer(sessionId, answer) {
    const path = `${chatPath(sessionId)}/answers`;
    const init = json("POST", answer);
    const keepalive = new Blob([String(init.body)]).size < KEEPALIVE_BYTES;
    // If the page is closing, there is no time to wait for a new token.
    await this.fetch(path, { ...init, keepalive }, this.#signIn.lastToken).catch((error) => {
      if (error.code !== "UNAUTHORIZED") throw error;
      return this.request(path, init);
    });
  }
}

/** `fetch`, with any failure as a `HalError`. @param {string} url @param {RequestInit} init */
export async function checkedFetch(url, init) {
  const response = await fetch(url, init).catch((error) => {
    throw init.signal?.aborted ? error : new HalError("SERVICE_UNAVAILABLE", "The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  throw new HalError(
    body?.code ?? { 401: "UNAUTHORIZED", 413: "TOO_LARGE" }[response.status] ?? "SERVER_ERROR",
    body?.error ?? `The server answered with status ${response.status}.`,
    Number(response.headers.get("Retry-After")) * 1000 || undefined,
  );
}

/** @param {string | null} id */
export function chatPath(id) {
  if (!id) throw new HalError("NOT_FOUND", "No chat is open.");
  return `chats/${encodeURIComponent(id)}`;
}

/** @param {string} method @param {object} body @returns {RequestInit} */
export function json(method, body) {
  return { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
}
