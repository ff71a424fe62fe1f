/**
 * The messages and retries of this client that have not ended. Each goes out again on every new socket under the
 * same id, so the server gives it one turn. With storage, a message also outlasts the page.
 */

/** @import { Emit, HalClient, Message, Pending, SendOptions } from "../hal-client.js" */
/** @import { Connection } from "./connection.js" */
/** @import { SignIn, Writer } from "./sign-in.js" */
/** @import { SavedMessage, SavedMessages } from "./storage.js" */
/** @import { Connected, ErrorFrame, StreamEnd } from "./types.js" */
import { HalError, errorFrame } from "./errors.js";
import { pause, randomId } from "./random.js";

/**
 * @typedef {object} Outgoing A message or a retry that has not ended.
 * @property {"user_message" | "retry"} type
 * @property {Message} message A retry's has only an id.
 * @property {Omit<SendOptions, "attachments"> & {clientTools?: object[]}} choices
 * @property {Writer} writer
 * @property {number} writtenAt
 * @property {{name: string, data: string}[] | null} uploads Null until the message is ready to be sent.
 * @property {"new" | "queued" | "shown"} stage How far the server is known to have got with it.
 * @property {number} sentBytes Its size on the current socket, or 0 if it is still to be sent there.
 * @property {number} failures
 * @property {boolean} [isSaved]
 * @property {HalError} [fault] Why it must be refused, unless the server turns out to have it.
 * @property {(end: StreamEnd) => void} resolve
 * @property {(error: Error) => void} reject
 */

export const CHAT_GONE = "The server no longer has that chat, so this is a new one.";
/** A frame of this size may be the reason why a link broke. */
export const LARGE_BYTES = 1_000_000;
const LARGE_TRIES = 3;
const REMEMBERED_ENDINGS = 100;
/** Time for a write to `localStorage` to reach the other tabs. */
const STORAGE_LAG_MS = 100;
/** An older saved message is given back, not sent. */
const FRESH_MS = 86_400_000;

export class Outbox {
  /** Whether nobody sees this chat, as with a courier's. A message that is refused then stays saved. */
  isUnattended = false;

  /** @type {Map<string, Outgoing>} By id, oldest first. */
  #messages = new Map();
  /** Whether the open chat is a new one to which nothing has been sent. */
  #isBlank;
  #client;
  #emit;
  #connection;
  #signIn;
  #saved;

  /**
   * @param {{client: HalClient, emit: Emit, connection: Connection, signIn: SignIn,
   *   saved: SavedMessages | null}} parts
   */
  constructor({ client, emit, connection, signIn, saved }) {
    this.#client = client;
    this.#emit = emit;
    this.#connection = connection;
    this.#signIn = signIn;
    this.#saved = saved;
    this.#isBlank = !client.sessionId;
  }

  get ids() {
    return [...this.#messages.keys()];
  }

  get hasRetry() {
    return [...this.#messages.values()].some(({ type }) => type === "retry");
  }

  /** @returns {Pending[]} */
  get pending() {
    return [...this.#messages.values()]
      .filter(({ type, stage }) => type === "user_message" && stage !== "shown")
      .map(({ message, stage, isSaved = false }) => ({ ...message, queued: stage === "queued", saved: isSaved }));
  }

  /** The agent that a message asks for. @param {string} id */
  agentOf(id) {
    return this.#messages.get(id)?.choices.agent;
  }

  // Sending

  /**
   * @param {Outgoing["type"]} type @param {string} content @param {File[]} attachments
   * @param {Outgoing["choices"]} choices @returns {Promise<StreamEnd>}
   */
  add(type, content, attachments, choices) {
    const message = { id: randomId(), content, attachments };
    /** @type {Promise<StreamEnd>} */
    const ending = new Promise((resolve, reject) => {
      const uploads = attachments.length ? null : [];
      const progress = { stage: /** @type {const} */ ("new"), sentBytes: 0, failures: 0, resolve, reject };
      const { writer } = this.#signIn;
      const outgoing = { type, message, choices, uploads, writer, writtenAt: Date.now(), ...progress };
      this.#messages.set(message.id, outgoing);
      if (this.#save(outgoing) && !uploads) this.#saved?.saveFiles(message.id, attachments);
      if (!uploads) this.#readFiles(outgoing);
    });
    ending.catch(() => {}); // A caller may ignore the ending.
    return ending;
  }

  /** Send what this socket has not carried yet, in the order in which it was written. @returns {void} */
  flush() {
    if (!this.#connection.isOpen) return;
    for (const outgoing of this.#messages.values()) {
      const { type, message, choices, uploads, sentBytes, fault, stage } = outgoing;
      if (fault && stage === "new") {
        this.#refuse(outgoing, errorFrame(fault));
        return this.flush(); // A listener may have left the chat.
      }
      if (!uploads) break;
      if (sentBytes) continue;
      if (this.#isBlank) {
        this.#isBlank = false;
        for (const each of this.#messages.values()) this.#save(each);
      }
      const { id, content } = message;
      const fields = type === "retry" ? {} : { content, ...choices, attachments: uploads };
      outgoing.sentBytes = this.#connection.write({ type, id, ...fields });
    }
  }

  /** The socket is gone, so the next one must carry every message. */
  markUnsent() {
    for (const outgoing of this.#messages.values()) outgoing.sentBytes = 0;
  }

  /** @param {Outgoing} outgoing */
  async #readFiles(outgoing) {
    try {
      outgoing.uploads = await Promise.all(outgoing.message.attachments.map(upload));
    } catch (error) {
      this.#refuse(outgoing, errorFrame(error));
    }
    this.flush();
  }

  // What the server says

  /**
   * Compare the outbox with what the server has, after a join.
   * @param {Connected} connected @param {string | null} wanted The chat that was asked for.
   * @param {string[]} asked The ids of the chat's messages, oldest first.
   */
  join({ resumed, queued }, wanted, asked) {
    this.#isBlank = !resumed;
    this.#leaveForeign(resumed);
    this.restore(wanted, new Set(queued), resumed);
    for (const [id, outgoing] of this.#messages) {
      const place = asked.indexOf(id);
      if (!resumed && outgoing.isSaved && !this.#saved?.holds(id)) {
        // Each tab gets a new chat of its own, so here the server could not tell that the message is a repeat.
        this.#leave(id)?.reject(new HalError("CLOSED", "Another tab has taken the message over."));
      } else if (!resumed && outgoing.stage !== "new") {
        this.#take(id)?.reject(new HalError("NOT_FOUND", CHAT_GONE));
      } else if (place >= 0 && asked.length - place > REMEMBERED_ENDINGS) {
        // The server has forgotten the id, so sending it again would start a second turn.
        this.#take(id)?.reject(new HalError("NOT_FOUND", "The message ended too long ago to say how."));
      } else if (place >= 0 || queued.includes(id)) {
        this.advance(id, place >= 0 ? "shown" : "queued");
      } else {
        this.#save(outgoing);
      }
    }
  }

  /** Give up what somebody else wrote. @param {boolean} isOwner Whether the server let this user rejoin the chat. */
  #leaveForeign(isOwner) {
    for (const [id, outgoing] of this.#messages) {
      const { writer, isSaved } = outgoing;
      const isKnown = writer.user || (isSaved && writer.token && !isOwner);
      if (isKnown && !this.#signIn.isSame(writer)) {
        this.#leave(id)?.reject(new HalError("CLOSED", "Another user signed in before the message ended."));
      } else {
        outgoing.writer = this.#signIn.writer;
      }
    }
  }

  /**
   * The server has the message, so a repeat needs no files.
   * @param {string} id @param {"queued" | "shown"} stage
   */
  advance(id, stage) {
    const outgoing = this.#messages.get(id);
    if (!outgoing) return;
    Object.assign(outgoing, { stage, uploads: [] });
    if (stage === "queued") {
      this.#save(outgoing); // The server does not repeat a queued message's text after a reload.
    } else {
      outgoing.isSaved = false;
      this.#saved?.remove(id);
    }
  }

  /** @param {StreamEnd} end */
  end(end) {
    const outgoing = this.#messages.get(end.messageId);
    if (!outgoing) return;
    const mayHaveTurn = end.status === "failed" || outgoing.stage !== "new";
    if (end.turnId || !mayHaveTurn || end.error?.code === "INVALID_MESSAGE") return this.#resolve(end);
    // This is not the turn's ending: the store failed during the write, or only a repeat was refused.
    this.#connection.after(Math.max(end.error?.retryAfterMs ?? 0, pause(outgoing.failures++)), () => {
      outgoing.sentBytes = 0;
      this.flush();
    });
  }

  /**
   * Refuse a message that the socket closed on. If any frame was too large, the largest was.
   * @param {number} code
   */
  refuseOversized(code) {
    const largest = [...this.#messages.values()].find(
      ({ stage, sentBytes }) => stage === "new" && sentBytes > 0 && sentBytes === this.#connection.largestBytes,
    );
    const error = errorFrame(new HalError("TOO_LARGE", "The message is too large to send."));
    if (code === 1009) return largest ? this.#refuse(largest, error) : this.#emit("error", error);
    // A server that hangs up in mid-upload may reset the connection, and then its 1009 is lost.
    if (code === 1006 && largest && largest.sentBytes > LARGE_BYTES && ++largest.failures >= LARGE_TRIES) {
      this.#refuse(largest, error);
    }
  }

  // Leaving the outbox

  /** Reject every message's promise. Those that are saved stay so. */
  abandon() {
    const error = new HalError("CLOSED", "The chat was left before the message ended.");
    for (const id of this.#messages.keys()) this.#leave(id)?.reject(error);
  }

  /** The client is about to open another chat. @param {string | null} sessionId */
  moveTo(sessionId) {
    this.#isBlank = !sessionId;
  }

  /**
   * End a message as the server does when it refuses one.
   * @param {Outgoing} outgoing @param {ErrorFrame} error
   */
  #refuse({ message }, error) {
    this.#resolve({ type: "stream_end", status: "rejected", messageId: message.id, error });
    this.#emit("error", error);
    this.#emit("change");
  }

  /** @param {StreamEnd} end */
  #resolve(end) {
    const outgoing = this.#messages.get(end.messageId);
    if (!outgoing || !this.isUnattended || end.status !== "rejected") return this.#take(end.messageId)?.resolve(end);
    // Nobody sees a courier's chat, so the message stays saved until the user opens that, or any new one.
    this.#isBlank = !this.#client.entries.length;
    this.#save(outgoing);
    this.#leave(end.messageId);
  }

  /** Take a message out of the outbox and out of storage. @param {string} id */
  #take(id) {
    if (this.#messages.has(id)) this.#saved?.remove(id);
    return this.#leave(id);
  }

  /** Take a message out of the outbox. If it is saved, a client may take it up again. @param {string} id */
  #leave(id) {
    const outgoing = this.#messages.get(id);
    this.#messages.delete(id);
    this.#saved?.release(id);
    return outgoing;
  }

  // Messages that outlast the page

  /** Save the messages again with what is now known of their writer. */
  saveWriter() {
    for (const outgoing of this.#messages.values()) if (outgoing.writer === this.#signIn.writer) this.#save(outgoing);
  }

  /** @param {Outgoing} outgoing @returns {boolean} Whether it is in storage now. */
  #save(outgoing) {
    const { type, message, choices, writer, writtenAt, stage, isSaved } = outgoing;
    if (!this.#saved || type === "retry" || stage === "shown") return false;
    const { id, content, attachments } = message;
    // A restored message has no files until they are loaded.
    const fileCount = (isSaved && this.#saved.read(id)?.fileCount) || attachments.length;
    const sessionId = this.#isBlank ? null : this.#client.sessionId;
    const saved = { id, content, fileCount, choices, writer, writtenAt, stage, sessionId };
    return (outgoing.isSaved = this.#saved.hold(saved) || Boolean(isSaved));
  }

  /**
   * Put this user's saved messages for this chat in the outbox, unless another tab holds them.
   * @param {string | null} sessionId The chat that was asked for.
   * @param {Set<string> | null} queued The ids in the server's queue, or null before a join.
   * @param {boolean} [isOwner] The server has let this user rejoin it, so whatever was written in it is theirs.
   * @returns {boolean} Whether there were any.
   */
  restore(sessionId, queued, isOwner = false) {
    const found = (this.#saved?.unheld() ?? []).filter((saved) => {
      const isHere = saved.sessionId ? saved.sessionId === sessionId : this.#isBlank;
      const isOwn = this.#signIn.isSame(saved.writer) || (isOwner && !saved.writer.user);
      const isKnown = saved.stage === "new" || queued !== null;
      return isHere && isOwn && isKnown && !this.#messages.has(saved.id);
    });
    for (const saved of found) {
      if (saved.stage === "new" || queued?.has(saved.id)) this.#takeOver(saved);
      else this.#saved?.remove(saved.id); // It has left the server's queue since.
    }
    const oldestFirst = [...this.#messages].sort(([, a], [, b]) => a.writtenAt - b.writtenAt);
    if (found.length) this.#messages = new Map(oldestFirst);
    return found.length > 0;
  }

  /** @param {SavedMessage} saved */
  async #takeOver(saved) {
    const { id, content, fileCount, choices, writer, writtenAt, stage } = saved;
    /** @type {Outgoing} */
    const outgoing = {
      type: "user_message",
      message: { id, content, attachments: [] },
      choices,
      writer: writer.user ? writer : this.#signIn.writer,
      writtenAt,
      uploads: stage === "new" ? null : [],
      stage,
      sentBytes: 0,
      failures: 0,
      isSaved: true,
      // The promise of `send` is gone, so an event gives a refused message back.
      resolve: ({ status, error }) => {
        if (status === "rejected" && error) this.#emit("returned", { ...outgoing.message, error });
      },
      reject: () => {},
    };
    this.#messages.set(id, outgoing);
    this.#saved?.hold(saved);
    // Two tabs may take a message over at once. After a moment both read the same last write, and one gives way.
    await new Promise((resolve) => setTimeout(resolve, STORAGE_LAG_MS));
    const attachments = (fileCount && (await this.#saved?.files(id))) || [];
    if (this.#messages.get(id) !== outgoing) return;
    outgoing.message = { id, content, attachments };
    if (outgoing.stage === "new" && !this.#saved?.holds(id)) {
      this.#leave(id);
    } else if (attachments.length < fileCount) {
      outgoing.fault = new HalError("INVALID_MESSAGE", "The browser did not keep the message's files.");
    } else if (Date.now() - writtenAt > FRESH_MS) {
      outgoing.fault = new HalError("TIMEOUT", "The message is over a day old, so it was not sent.");
    } else if (outgoing.stage === "new") {
      await this.#readFiles(outgoing);
    }
    this.flush();
    this.#emit("change");
  }
}

/** @param {File} file @returns {Promise<{name: string, data: string}>} */
function upload(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve({ name: file.name, data: String(reader.result).split(",").at(-1) ?? "" });
    reader.onerror = () => reject(new HalError("INVALID_MESSAGE", `${file.name} could not be read.`));
    reader.readAsDataURL(file);
  });
}
