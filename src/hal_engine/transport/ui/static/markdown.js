/**
 * Gets the HTML of Markdown from the server. That of a streaming answer comes with its frames on the socket.
 * Any other text is posted: one request at a time, for all the texts that have changed.
 */

/** @import { Frame, HalClient } from "./hal-client.js" */
/** @import { Prose } from "./prose.js" */
import { HalError } from "./hal-client.js";

/** @typedef {{text: string, finished: string, tail: string, isWhole: boolean}} Answer Its HTML is `finished + tail`. */

const MAX_CHARS = 200_000;
const MAX_BATCH = 100;
/** How many answers' HTML is kept. A prose takes its own at once, so only those that stream together count. */
const MAX_ANSWERS = 100;
const PAUSE_MS = 100;
/** A streaming text is posted whole each time, so the pause grows with its length. */
const CHARS_PER_PAUSE_MS = 20;
const PATIENCE_MS = 1_000;
const TIMEOUT_MS = 15_000;
const LONGEST_PAUSE_MS = 8_000;

export class Markdown {
  #client;
  /** @type {Map<string, Answer>} By the entry's index, after those of the calls that it is inside. */
  #answers = new Map();
  /** @type {Set<Prose>} */
  #stale = new Set();
  #isPosting = false;
  #batchSize = MAX_BATCH;
  #failures = 0;

  /** Make it before the client connects, so that the socket asks for HTML. @param {HalClient} client */
  constructor(client) {
    this.#client = client;
    client.wantsHtml = true;
    client.addEventListener("frame", (event) => this.#receive(/** @type {CustomEvent} */ (event).detail, ""));
  }

  /** Call it after each `prose.set`. @param {Prose} prose */
  async render(prose) {
    await null; // The frame that changed the text may not have reached this object's listener yet.
    for (const { text, finished, tail, isWhole } of this.#answers.values()) {
      if (text === prose.text && (isWhole || prose.isStreaming)) return prose.showHtml(finished + tail, text, isWhole);
    }
    this.#stale.add(prose);
    if (this.#isPosting) return;
    this.#isPosting = true;
    await sleep(0); // The rest of a rejoin joins this batch.
    while (this.#stale.size) await sleep(await this.#postBatch());
    this.#batchSize = MAX_BATCH;
    this.#isPosting = false;
  }

  /** @param {Frame & {finished?: string, tail?: string, html?: string}} frame @param {string} inside @returns {void} */
  #receive(frame, inside) {
    if (frame.type === "connected") this.#answers.clear();
    if (!("index" in frame)) return;
    const place = `${inside}/${frame.index}`;
    if (frame.type === "child") return this.#receive(frame.frame, place);
    const { finished, tail = "", html } = frame;
    const answer = this.#answers.get(place);
    this.#answers.delete(place);
    if (frame.type === "entry_upsert" && frame.entry.role === "assistant" && finished !== undefined) {
      this.#answers.set(place, { text: frame.entry.content, finished, tail, isWhole: false });
    } else if (frame.type === "entry_delta" && answer && finished !== undefined) {
      this.#answers.set(place, { ...answer, text: answer.text + frame.delta, finished: answer.finished + finished, tail });
    } else if (frame.type === "entry_commit" && answer && html !== undefined) {
      this.#answers.set(place, { ...answer, finished: html, tail: "", isWhole: true });
    }
    const [oldest] = this.#answers.keys();
    if (this.#answers.size > MAX_ANSWERS) this.#answers.delete(oldest);
  }

  /** @returns {Promise<number>} How long to pause. */
  async #postBatch() {
    const { jobs, chars } = this.#takeBatch();
    if (!jobs.length) return 0;
    const showPlain = () => {
      for (const prose of [...jobs.map((job) => job.prose), ...this.#stale]) prose.showPlain();
    };
    const impatience = setTimeout(showPlain, PATIENCE_MS);
    const pause = PAUSE_MS + (jobs.some((job) => job.prose.isStreaming) ? chars / CHARS_PER_PAUSE_MS : 0);
    try {
      const response = await this.#client.request("ui/api/markdown", {
        method: "POST",
        headers: { "Content-Type": "application/json" },
        body: JSON.stringify({ sources: jobs.map(({ text }) => ({ text })) }),
        signal: AbortSignal.timeout(TIMEOUT_MS),
      });
      /** @type {{finished: string}[]} */
      const results = await response.json();
      jobs.forEach(({ prose, text }, index) => prose.showHtml(results[index].finished, text, true));
      this.#failures = 0;
      return pause;
    } catch (error) {
      showPlain();
      const isRefused = error instanceof HalError && error.code === "TOO_LARGE";
      if (!isRefused || jobs.length > 1) for (const job of jobs) this.#stale.add(job.prose);
      if (isRefused) this.#batchSize = 1; // To find the text at fault, which stays plain.
      return isRefused ? pause : Math.min(250 * 2 ** this.#failures++, LONGEST_PAUSE_MS);
    } finally {
      clearTimeout(impatience);
    }
  }

  /** The latest first, as those are in view. */
  #takeBatch() {
    const jobs = [];
    let chars = 0;
    for (const prose of [...this.#stale].reverse()) {
      const { text } = prose;
      if (text.length > MAX_CHARS) {
        prose.showPlain();
      } else if (prose.element.isConnected && !prose.isUpToDate) {
        if (jobs.length === this.#batchSize || chars + text.length > MAX_CHARS) break;
        chars += text.length;
        jobs.push({ prose, text });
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
