/** Loads one part of the console and keeps it fresh. It says when that part is loading, empty or failing. */

import { explain } from "../notice.js";
import { isFinal } from "./api.js";
import { create, fill } from "./elements.js";

const RETRY_MS = 5_000;

/** @typedef {(signal: AbortSignal) => Promise<string | void>} Load It draws, and may return words for the state line. */

export class Loader {
  #state;
  #pauseMs;
  #job = new AbortController();
  /** Asks the running job for one more load. */
  refresh = () => {};

  /** @param {HTMLElement} state The line that says what is going on. @param {number} pauseMs Between two loads. */
  constructor(state, pauseMs = 0) {
    this.#state = state;
    this.#pauseMs = pauseMs;
  }

  /** Give up any earlier job, and load at once. @param {Load} load @returns {AbortSignal} It aborts with the job. */
  start(load) {
    this.stop();
    this.#job = new AbortController();
    this.#say("loading", "Loading…");
    this.#run(load, this.#job.signal);
    return this.#job.signal;
  }

  stop() {
    this.#job.abort();
    this.refresh();
    this.#say("");
  }

  /** @param {Load} load @param {AbortSignal} signal */
  async #run(load, signal) {
    while (!signal.aborted) {
      const asked = new Promise((resolve) => (this.refresh = () => resolve(null)));
      try {
        const words = await load(signal);
        signal.throwIfAborted();
        this.#say("", words ?? "");
      } catch (error) {
        if (signal.aborted) return;
        const again = create("button", { className: "secondary", onclick: () => this.refresh() }, "Try again");
        this.#say("problem", explain(error), !isFinal(error) && again);
        if (!isFinal(error)) setTimeout(this.refresh, RETRY_MS);
      }
      await Promise.all([asked, new Promise((resolve) => setTimeout(resolve, this.#pauseMs))]);
    }
  }

  /** @param {string} kind @param {import("./elements.js").Child[]} content */
  #say(kind, ...content) {
    this.#state.className = `state ${kind}`;
    fill(this.#state, ...content);
  }
}
