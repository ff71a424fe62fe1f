/** The user's decisions and answers, kept until their calls stop waiting. The last choice for a call counts. */

/** @import { Decision } from "../hal-client.js" */
/** @import { Connection } from "./connection.js" */
/** @import { Entry } from "./types.js" */
import { waitingCall } from "./entries.js";

/**
 * @typedef {object} Unconfirmed A decision or an answer whose call still waits.
 * @property {Decision} decision
 * @property {string | undefined} expiresAt It tells this wait from a later one of the same call.
 * @property {number} sentBytes Its size on the current socket, or 0 if it is still to be sent there.
 * @property {boolean} wasSent
 */

export class Decisions {
  /** @type {Map<string, Unconfirmed>} By the call's id. */
  #unconfirmed = new Map();

  /** @returns {Record<string, Decision | undefined>} */
  get byCall() {
    return Object.fromEntries([...this.#unconfirmed].map(([id, { decision }]) => [id, decision]));
  }

  /** @param {string} id @param {Decision} decision @param {(Entry | null)[]} entries */
  choose(id, decision, entries) {
    const expiresAt = waitingCall(entries, id)?.expiresAt;
    this.#unconfirmed.set(id, { decision, expiresAt, sentBytes: 0, wasSent: false });
  }

  /** Send those that this socket has not carried yet. @param {Connection} connection */
  flush(connection) {
    for (const [toolCallId, unconfirmed] of this.#unconfirmed) {
      const { decision, sentBytes } = unconfirmed;
      if (sentBytes || !connection.isOpen) continue;
      const type = decision.verdict ? "decision" : "answer";
      unconfirmed.sentBytes = connection.write({ type, toolCallId, ...decision });
      unconfirmed.wasSent = true;
    }
  }

  /** The socket is gone, so the next one must carry them all. */
  markUnsent() {
    for (const unconfirmed of this.#unconfirmed.values()) unconfirmed.sentBytes = 0;
  }

  /**
   * Drop the decisions whose calls wait no longer, or wait anew.
   * @param {(Entry | null)[]} entries @returns {boolean} Whether one of them was never sent.
   */
  dropLapsed(entries) {
    const lapsed = this.drop(({ expiresAt }, id) => {
      const call = waitingCall(entries, id);
      return !call || (expiresAt !== undefined && call.expiresAt !== expiresAt);
    });
    return lapsed.some(({ wasSent }) => !wasSent);
  }

  /** @param {(unconfirmed: Unconfirmed, id: string) => boolean} matches @returns {Unconfirmed[]} Those that did. */
  drop(matches) {
    const dropped = [...this.#unconfirmed].filter(([id, unconfirmed]) => matches(unconfirmed, id));
    for (const [id] of dropped) this.#unconfirmed.delete(id);
    return dropped.map(([, unconfirmed]) => unconfirmed);
  }
}
