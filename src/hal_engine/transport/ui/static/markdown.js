/** Has the server render Markdown: one request at a time, for all the texts that have changed. */

/** @import { Prose, Rendered } from "./prose.js" */
import { HalError } from "./hal-client.js";
import { MAX_CHARS } from "./prose.js";

const MAX_BATCH = 100;
const PAUSE_MS = 100;
/** A long list or table stays open to its end, so the pause grows with the request. */
const CHARS_PER_PAUSE_MS = 100;
const PATIENCE_MS = 1_000;
const TIMEOUT_MS = 15_000;
const LONGEST_PAUSE_MS = 8_000;

export class Markdown {
  #client;
  /** @type {Set<Prose>} */
  #stale = new Set();
  #isRunning = false;
  #batchSize = MAX_BATCH;
  #failures = 0;

  /** @param {import("./hal-client.js").HalClient} client */
  constructor(client) {
    this.#client = client;
  }

  /** @param {Prose} prose */
  async render(prose) {
    this.#stale.add(prose);
    if (this.#isRunning) return;
    this.#isRunning = true;
    await sleep(0); // The rest of a rejoin joins this batch.
    while (this.#stale.size) await sleep(await this.#renderBatch());
    this.#batchSize = MAX_BATCH;
    this.#isRunning = false;
  }

  /** @returns {Promise<number>} How long to pause. */
  async #renderBatch() {
    const { jobs, chars } = this.#takeBatch();
    if (!jobs.length) return 0;
    const showPlain = () => {
      for (const prose of [...jobs.map((job) => job.prose), ...this.#stale]) prose.showPlain();
    };
    const impatience = setTimeout(showPlain, PATIENCE_MS);
    try {
      const response = await this.#client.request("ui/api/markdown", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify({ sources: jobs.map((job) => job.source) }),
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      /** @type {Rendered[]} */
      const results = await response.json();
      results.forEach((result, index) => jobs[index].apply(result));
      this.#failures = 0;
      return PAUSE_MS + (jobs.some((job) => job.source.streaming) ? chars / CHARS_PER_PAUSE_MS : 0);
    } catch (error) {
      showPlain();
      const isRefused = error instanceof HalError && error.code === "TOO_LARGE";
      if (!isRefused || jobs.length > 1) for (const job of jobs) this.#stale.add(job.prose);
      if (isRefused) this.#batchSize = 1; // To find the text at fault, which stays plain.
      return isRefused ? PAUSE_MS : Math.min(250 * 2 ** this.#failures++, LONGEST_PAUSE_MS);
    } finally {
      clearTimeout(impatience);
    }
  }

  /** The latest first, as those are in view. */
  #takeBatch() {
    const jobs = [];
    let chars = 0;
    for (const prose of [...this.#stale].reverse()) {
      const job = prose.element.isConnected ? prose.job() : null;
      if (job) {
        if (jobs.length === this.#batchSize || chars + job.source.text.length > MAX_CHARS) break;
        chars += job.source.text.length;
        jobs.push({ prose, ...job });
      }
      this.#stale.delete(prose);
    }
    return { jobs, chars };
  }
}

/** @param {number} ms */
function sleep(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}
