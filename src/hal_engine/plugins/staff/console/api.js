/** The staff routes, called with the credential of whoever is signed in. */

import { HalClient, HalError } from "../hal-client.js";

const TIMEOUT_MS = 20_000;
/** Servers send a heartbeat every 30 seconds by default. */
const SILENCE_MS = 75_000;
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 8_000;

export class Api {
  /** It never connects, and serves only for its `request`. */
  client;
  #onSignedOut;

  /** @param {string | null} token @param {(error: HalError) => void} onSignedOut */
  constructor(token, onSignedOut) {
    this.client = new HalClient({ token });
    this.#onSignedOut = onSignedOut;
  }

  /** @param {string} path Under `staff/`. @param {RequestInit} [init] */
  async request(path, init) {
    try {
      return await this.client.request(`staff/${path}`, init);
    } catch (error) {
      if (codeOf(error) === "UNAUTHORIZED") this.#onSignedOut(/** @type {HalError} */ (error));
      throw error;
    }
  }

  /**
   * @param {string} path @param {Record<string, string | number | null | undefined>} [query] Blanks are left out.
   * @param {AbortSignal} [signal] @returns {Promise<any>}
   */
  get(path, query = {}, signal = undefined) {
    const given = Object.entries(query).flatMap(([name, value]) => (value ? [[name, String(value)]] : []));
    return this.#json(`${path}?${new URLSearchParams(given)}`, {}, signal);
  }

  /** @param {string} path @param {object} [body] */
  post(path, body = {}) {
    return this.#json(path, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
  }

  /** @param {string} path @param {RequestInit} init @param {AbortSignal} [signal] */
  async #json(path, init, signal) {
    const timeout = AbortSignal.timeout(TIMEOUT_MS);
    try {
      return await (await this.request(path, { ...init, signal: AbortSignal.any(signal ? [signal, timeout] : [timeout]) })).json();
    } catch (error) {
      throw timeout.aborted ? new HalError("TIMEOUT", "The server did not answer in time.") : error;
    }
  }

  /**
   * Follow a stream of server-sent events until `signal` aborts, and resume it whenever it breaks.
   * `EventSource` cannot send a token. A browser has only six HTTP/1.1 connections to a server for all its tabs,
   * so a hidden tab gives its streams up until it is shown again.
   * @param {string} path @param {AbortSignal} signal
   * @param {(events: any[]) => void} onEvents @param {(problem: unknown) => void} onLink Gets null once connected.
   */
  async follow(path, signal, onEvents, onLink) {
    let [lastId, failures] = ["", 0];
    while (!signal.aborted) {
      if (document.hidden) {
        await wake(Infinity, signal);
        continue;
      }
      const attempt = new AbortController();
      const either = AbortSignal.any([signal, attempt.signal]);
      document.addEventListener("visibilitychange", () => attempt.abort(), { signal: either });
      addEventListener("offline", () => attempt.abort(), { signal: either });
      let silence = setTimeout(() => attempt.abort(), TIMEOUT_MS);
      try {
        const response = await this.request(path, { signal: either, headers: lastId ? { "Last-Event-ID": lastId } : {} });
        onLink(null);
        for await (const lines of linesOf(response)) {
          clearTimeout(silence);
          silence = setTimeout(() => attempt.abort(), SILENCE_MS);
          const events = valuesOf("data", lines).map((data) => JSON.parse(data));
          lastId = valuesOf("id", lines).at(-1) ?? lastId;
          if (events.some(({ type }) => type !== "error")) failures = 0;
          if (events.length) onEvents(events);
        }
      } catch (error) {
        if (signal.aborted || document.hidden) continue;
        onLink(error);
        if (isFinal(error)) return;
      } finally {
        clearTimeout(silence);
        attempt.abort();
      }
      await wake(Math.min(FIRST_PAUSE_MS * 2 ** failures++, LONGEST_PAUSE_MS) * (0.5 + Math.random() / 2), signal);
    }
  }
}

/** @param {string} id */
export function chatPath(id) {
  return `chats/${encodeURIComponent(id)}`;
}

/** @param {unknown} error */
export function codeOf(error) {
  return error instanceof HalError ? error.code : null;
}

/** Whether asking again would get the same refusal. @param {unknown} error */
export function isFinal(error) {
  return ["UNAUTHORIZED", "FORBIDDEN", "NOT_FOUND", "INVALID_MESSAGE", "INVALID_FORMAT"].includes(codeOf(error) ?? "");
}

/** The lines of the events that each piece of the body completes. @param {Response} response */
async function* linesOf({ body }) {
  if (!body) return;
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece = await reader.read(); !piece.done; piece = await reader.read()) {
    const events = (unfinished + piece.value).split("\n\n");
    unfinished = events.pop() ?? "";
    yield events.flatMap((event) => event.split("\n"));
  }
}

/** @param {string} field @param {string[]} lines */
function valuesOf(field, lines) {
  return lines.filter((line) => line.startsWith(`${field}: `)).map((line) => line.slice(field.length + 2));
}

/**
 * Wait for this long, or until the tab is shown or hidden, the browser comes online, or `signal` aborts.
 * @param {number} ms @param {AbortSignal} signal
 */
async function wake(ms, signal) {
  if (signal.aborted) return;
  const listeners = new AbortController();
  await new Promise((resolve) => {
    if (ms < Infinity) setTimeout(resolve, ms);
    document.addEventListener("visibilitychange", resolve, { signal: listeners.signal });
    addEventListener("online", resolve, { signal: listeners.signal });
    signal.addEventListener("abort", resolve, { signal: listeners.signal });
  });
  listeners.abort();
}
