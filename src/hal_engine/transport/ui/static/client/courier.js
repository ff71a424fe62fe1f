/** Sends the saved messages of chats that are not open, one chat at a time, through a second client. */

/** @import { Emit, HalClient } from "../hal-client.js" */
/** @import { SignIn } from "./sign-in.js" */
/** @import { SavedMessages } from "./storage.js" */

/**
 * @typedef {object} Parts
 * @property {SavedMessages} saved
 * @property {SignIn} signIn
 * @property {Emit} emit
 * @property {(sessionId: string | null) => HalClient} connect Makes a client that sends that chat's messages.
 * @property {() => void} onDone One chat's messages have been tried, so the next chat's may go.
 */

export class Courier {
  #parts;
  /** @type {HalClient | null} */
  #client = null;
  /** @type {Set<string>} The messages that the server has taken or refused. None is tried twice. */
  #tried = new Set();

  /** @param {Parts} parts */
  constructor(parts) {
    this.#parts = parts;
  }

  get isOut() {
    return this.#client !== null;
  }

  /** Set out for the chat of the oldest message that waits. @param {string[]} ownIds Those of the open chat. */
  start(ownIds) {
    const { saved, signIn, emit, connect, onDone } = this.#parts;
    const due = saved
      .unheld()
      .filter(({ id }) => !this.#tried.has(id) && !ownIds.includes(id))
      .filter(({ stage, writer }) => stage === "new" && signIn.isSame(writer));
    if (!due[0]) return;
    const { sessionId } = due[0];
    const ids = due.filter((each) => each.sessionId === sessionId).map(({ id }) => id);
    const client = (this.#client = connect(sessionId));
    client.addEventListener("change", () => {
      const { status, pending } = client;
      const isWorking = status === "connecting" || (status === "open" && pending.some(({ queued }) => !queued));
      if (isWorking || this.#client !== client) return;
      this.stop();
      if (status !== "open") return; // The next heartbeat tries again.
      for (const id of ids) this.#tried.add(id);
      if (ids.some((id) => saved.read(id)?.stage !== "new")) emit("delivered", /** @type {string} */ (client.sessionId));
      onDone();
    });
  }

  stop() {
    const client = this.#client;
    this.#client = null;
    client?.close();
  }
}
