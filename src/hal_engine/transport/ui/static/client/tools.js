/** The tools that a page runs. The server grants each call to the first tab that claims it. */

/** @import { BrowserTool } from "../hal-client.js" */
/** @import { Entry, ToolEntry } from "./types.js" */
import { errorFrame } from "./errors.js";
import { pause, randomId } from "./random.js";

/** @typedef {{toolCallId: string, content: unknown, isError?: true}} ToolAnswer */

/**
 * @typedef {object} Run A call that this tab has claimed.
 * @property {string} sessionId
 * @property {AbortController} ended
 * @property {AbortSignal} [claimedOn] The connection on which the claim was made.
 * @property {boolean} [hasStarted]
 * @property {ToolAnswer} [answer]
 * @property {AbortSignal | undefined} [answeredOn] The connection during which the answer was last sent.
 */

const LONGEST_ERROR_CHARS = 2_000;
/** How long a tab waits before it claims a call of a turn that it did not start. */
const CLAIM_DELAY_MS = { visible: 400, hidden: 1_500 };
const CLAIM_AGAIN_MS = 3_000;

export class BrowserTools {
  #tab = randomId();
  /** @type {BrowserTool[]} Of several with one name, the latest counts until it is unregistered. */
  #registered = [];
  /** @type {Map<string, Run>} */
  #runs = new Map();
  /** @type {AbortSignal | undefined} It aborts when the latest connection ends. */
  #connection;
  #server;

  /**
   * @param {{claim: (toolCallId: string, tab: string) => void,
   *   answer: (sessionId: string, answer: ToolAnswer) => Promise<void>}} server
   */
  constructor(server) {
    this.#server = server;
  }

  /** The tools to send with a message, if there are any. */
  get offered() {
    const offered = [...new Map(this.#registered.map((tool) => [tool.name, tool])).values()]
      .filter(({ description }) => description)
      .map(({ name, description, inputSchema }) => ({ name, description, inputSchema }));
    return offered.length ? offered : undefined;
  }

  /** @param {BrowserTool} given */
  register(given) {
    if (typeof given?.name !== "string" || !/^[A-Za-z_][\w-]{0,63}$/.test(given.name)) {
      throw new TypeError("A tool's name may have up to 64 letters, digits, _ and -, starting with a letter or _.");
    }
    if (typeof given.run !== "function") throw new TypeError(`The tool ${given.name} needs a function, run.`);
    const { name, description, inputSchema } = given;
    const tool = { name, description, inputSchema, run: given.run.bind(given) };
    this.#registered.push(tool);
    return () => {
      this.#registered = this.#registered.filter((each) => each !== tool);
    };
  }

  /**
   * Take each waiting call a step further: claim it, run it once it is granted, or send its answer again.
   * @param {string} sessionId @param {(Entry | null)[]} entries @param {boolean} isSender
   * @param {AbortSignal} connection
   */
  attend(sessionId, entries, isSender, connection) {
    this.#connection = connection;
    const claimDelay = isSender ? 0 : CLAIM_DELAY_MS[document.visibilityState];
    const calls = entries.flatMap((entry) =>
      entry?.role === "tool" && entry.status === "awaiting_client" && (entry.tab ?? this.#tab) === this.#tab
        ? [entry]
        : [],
    );
    for (const [id, run] of this.#runs) {
      if (run.sessionId !== sessionId || calls.some(({ toolCallId }) => toolCallId === id)) continue;
      this.#runs.delete(id);
      if (!run.answer) run.ended.abort();
    }
    for (const call of calls) {
      const id = call.toolCallId;
      if (!call.tab && !this.#find(call.toolName)) continue;
      const run = this.#runs.get(id) ?? { sessionId, ended: new AbortController() };
      this.#runs.set(id, run);
      if (!call.tab && run.claimedOn !== connection) this.#claim(call, run, claimDelay, connection);
      else if (call.tab && !run.hasStarted) this.#run(call, run);
      else if (run.answer && run.answeredOn !== connection) this.#deliver(run.answer, run);
    }
  }

  /** @param {string} name */
  #find(name) {
    return this.#registered.findLast((tool) => tool.name === name);
  }

  /**
   * Claim a call, and again after a pause until some tab has it, since a rate limit may refuse the claim.
   * @param {ToolEntry} call @param {Run} run @param {number} delay @param {AbortSignal} connection
   */
  #claim({ toolCallId, toolName }, run, delay, connection) {
    run.claimedOn = connection;
    const claim = () => {
      if (connection.aborted || this.#runs.get(toolCallId) !== run || run.hasStarted) return;
      if (this.#find(toolName)) this.#server.claim(toolCallId, this.#tab);
      setTimeout(claim, CLAIM_AGAIN_MS);
    };
    if (delay) setTimeout(claim, delay);
    else claim(); // A timer could be held back for a second or more in a hidden tab.
  }

  /** @param {ToolEntry} call @param {Run} run */
  async #run({ toolCallId, toolName, toolInput }, run) {
    run.hasStarted = true;
    try {
      const tool = this.#find(toolName);
      if (!tool) throw new Error("The page no longer has this tool, so it did not run.");
      const result = await tool.run(structuredClone(toolInput), { toolCallId, signal: run.ended.signal });
      run.answer = { toolCallId, content: JSON.parse(JSON.stringify(result) ?? "null") };
    } catch (error) {
      run.answer = failure(toolCallId, error instanceof Error ? error.message : String(error));
    }
    if (!run.ended.signal.aborted) this.#deliver(run.answer, run);
  }

  /** @param {ToolAnswer} answer @param {Run} run */
  async #deliver(answer, run, failures = 0) {
    const connection = (run.answeredOn = this.#connection);
    try {
      await this.#server.answer(run.sessionId, answer);
    } catch (error) {
      const { code, message, retryAfterMs = 0 } = errorFrame(error);
      if (this.#runs.get(answer.toolCallId) !== run) return;
      if (!["INVALID_MESSAGE", "INVALID_FORMAT", "TOO_LARGE"].includes(code)) {
        // If the connection has ended, the next one sends the answer again.
        const again = () => connection?.aborted || this.#deliver(answer, run, failures + 1);
        setTimeout(again, Math.max(retryAfterMs, pause(failures)));
      } else if (!answer.isError) {
        run.answer = failure(answer.toolCallId, `The tool ran, but its result was refused: ${message}`);
        this.#deliver(run.answer, run);
      }
    }
  }
}

/** @param {string} toolCallId @param {string} message @returns {ToolAnswer} */
function failure(toolCallId, message) {
  const content = [...message].slice(0, LONGEST_ERROR_CHARS).join("");
  return { toolCallId, content: content || "The tool failed.", isError: true };
}
