/**
 * A HAL Engine chat as state and events. It outlasts lost links and restarts, and sends each message once.
 * The class `HalClient` holds the chat's state and all that is public. The source has a file for each other job in the
 * folder `client`, and the server joins them into one module (see browser_client.py).
 */

/** @import { Connected, Conversation, Entry, ErrorFrame, Feedback, Frame, Rating, StreamEnd } from "./client/types.js" */
import { Connection } from "./client/connection.js";
import { Courier } from "./client/courier.js";
import { Decisions } from "./client/decisions.js";
import { applyFrame, innermost, isEntryFrame, rejoined } from "./client/entries.js";
import { HalError, errorFrame } from "./client/errors.js";
import { Http, chatPath, json } from "./client/http.js";
import { CHAT_GONE, LARGE_BYTES, Outbox } from "./client/outbox.js";
import { GuestToken, SignIn } from "./client/sign-in.js";
import { SavedMessages } from "./client/storage.js";
import { BrowserTools } from "./client/tools.js";

export * from "./client/types.js";
export { HalError, applyFrame };

/**
 * @typedef {"connecting" | "open" | "reconnecting" | "unauthorized" | "closed"} Status
 * @typedef {string | null | undefined} Token
 * @typedef {"queue" | "reject" | "interject" | "replace"} IfBusy
 * @typedef {"allow" | "deny" | "allow_and_remember"} Verdict
 * @typedef {{verdict?: Verdict, reason?: string | undefined, content?: string | string[]}} Decision
 * @typedef {{id: string, content: string, attachments: File[]}} Message
 * @typedef {Message & {queued: boolean, saved: boolean}} Pending
 */

/**
 * @typedef {object} Options
 * @property {string | URL | undefined} [url] The engine's base address. By default, where this module came from.
 * @property {Token | (() => Token | Promise<Token>)} [token] Without one, cookies are sent.
 * @property {string | null | undefined} [sessionId] The chat to rejoin. By default, a new one.
 * @property {unknown} [context] JSON that goes with every message, or a function that returns it.
 * @property {boolean | {tenant?: string | undefined} | undefined} [guest] Without a token, sign in as a guest.
 * @property {boolean | undefined} [storage] Keep unsent messages in the browser's storage.
 * @property {number | undefined} [tail] Join a chat with only about this many of its newest entries.
 */

/**
 * @typedef {object} SendOptions
 * @property {Iterable<File> | undefined} [attachments]
 * @property {IfBusy | undefined} [ifBusy]
 * @property {string | undefined} [agent]
 * @property {unknown} [context] JSON for the model and the tools, in place of the client's own `context`.
 */

/**
 * @template [Input=Record<string, unknown>]
 * @typedef {object} BrowserTool A tool that this page runs.
 * @property {string} name
 * @property {string | undefined} [description] With one, the tool is offered with each message. Without one,
 *   it implements a tool that the server declares.
 * @property {Record<string, unknown> | undefined} [inputSchema] A JSON Schema of type `object`.
 * @property {(input: Input, call: {toolCallId: string, signal: AbortSignal}) => unknown} run Returns JSON or a
 *   promise of it. `signal` aborts when the call is seen to have ended, as by a stop or a timeout.
 */

/**
 * @typedef {object} EventDetails The `detail` of each event.
 * @property {null} change
 * @property {number} entry The index of the entry that has appeared or changed.
 * @property {ErrorFrame} error
 * @property {Frame} frame
 * @property {Message & {error: ErrorFrame}} returned A saved message that will not be sent.
 * @property {string} delivered The id of another chat, whose saved messages have been sent.
 */

/**
 * @typedef {<Type extends keyof EventDetails>(type: Type, listener: (event: CustomEvent<EventDetails[Type]>) => void,
 *   options?: boolean | AddEventListenerOptions) => void} Listen
 * @typedef {<Type extends keyof EventDetails>(type: Type, detail?: EventDetails[Type]) => void} Emit
 * @typedef {{addEventListener: Listen, removeEventListener: Listen} & EventTarget} HalEventTarget
 */

/** Written inside `new URL`, it would make bundlers look for a file at that address. */
const MODULE_URL = import.meta.url;
const DEFAULT_AGENT = "default";
const DECISION_LATE = "That tool call was settled, or expired, before your choice came.";

export class HalClient extends /** @type {new () => HalEventTarget} */ (EventTarget) {
  /** @type {string | null} */
  sessionId;
  /** @type {(Entry | null)[]} By the server's index. An entry that changes is replaced, never mutated. */
  entries = [];
  /** With `tail`, the entries before this index are null until `loadEarlier()` brings them. */
  firstIndex = 0;
  /** @type {string[]} */
  examplePrompts = [];
  /** The open chat's agent. */
  agent = DEFAULT_AGENT;
  /** @type {Record<string, string>} The others that a new chat may choose, with their descriptions. */
  agents = {};
  /** @type {string | null} The name of the person who answers in place of the model, if one does. */
  heldBy = null;
  /** Whether the model call has failed and is being made again. */
  retrying = false;
  /** @type {string | null} Tells this user from others, as for keys in storage. It is no secret. */
  userKey = null;
  /** @type {unknown} JSON that goes with every message, or a function that returns it. */
  context;
  /** Whether answers come with their HTML. It is for the chat page's own modules, and may change with them. */
  wantsHtml = false;

  #base;
  #tail;
  #signIn;
  #http;
  #connection;
  #outbox;
  #decisions = new Decisions();
  #tools;
  #saved;
  /** @type {Courier | null} */
  #courier;
  /** @type {(() => boolean)[]} For each stop that is still to be sent, whether it still applies. */
  #stops = [];
  /** @type {string | null} `#startedId`, or else the id of the running turn's latest message. */
  #running = null;
  /** @type {string | null} The id of the running turn if it has no user entry, as for a retry. */
  #startedId = null;
  /** @type {Set<string>} */
  #queued = new Set();
  /** @type {ErrorFrame | undefined} The latest frame, if it was an error. It explains what comes next. */
  #cause;
  /** @type {string | null} The chat that this client is erasing, whose loss is no error. */
  #erasing = null;

  /** @param {Options} [options] */
  constructor({ url = new URL("..", MODULE_URL), token, sessionId = null, context, guest, storage, tail } = {}) {
    super();
    // There is no document while a server renders the page.
    const { origin, pathname } = new URL(url, globalThis.document?.baseURI ?? MODULE_URL);
    this.#base = origin + pathname.replace(/\/+$/, "");
    this.sessionId = sessionId;
    this.context = context;
    this.#tail = tail;
    const guestToken = guest ? new GuestToken(this.#base, guest === true ? undefined : guest.tenant) : null;
    const signIn = (this.#signIn = new SignIn(token, guestToken));
    const saved = (this.#saved = storage ? new SavedMessages(this.#base) : null);
    /** @type {Emit} */
    const emit = (type, detail) => this.#emit(type, detail);
    this.#http = new Http(this.#base, signIn);
    this.#connection = new Connection(signIn, this.#http, {
      address: () => this.#address(),
      onSignIn: () => this.#showSaved(),
      onJoin: (frames) => this.#join(frames),
      onFrame: (frame) => this.#receive(frame),
      onHeartbeat: () => this.#sendSaved(), // Another tab may have closed, and left messages.
      onClose: (code) => this.#socketClosed(code),
      onAttemptEnd: () => this.#attemptEnded(),
      onStatus: () => emit("change"),
      onError: (error) => emit("error", error),
    });
    this.#outbox = new Outbox({ client: this, emit, connection: this.#connection, signIn, saved });
    this.#tools = new BrowserTools({
      claim: (toolCallId, tab) => this.#connection.write({ type: "claim", toolCallId, tab }),
      answer: (sessionId, answer) => this.#http.postAnswer(sessionId, answer),
    });
    this.#courier =
      saved &&
      new Courier({ saved, signIn, emit, connect: (id) => this.#courierFor(id), onDone: () => this.#sendSaved() });
  }

  /** @returns {Status} */
  get status() {
    return this.#connection.status;
  }

  /** Whether a turn is unfinished or a message is queued, whichever tab sent it, or a retry is on its way. */
  get busy() {
    return this.#running !== null || this.#queued.size > 0 || this.#outbox.hasRetry;
  }

  /** @returns {Pending[]} The messages from this client whose entries have not appeared. */
  get pending() {
    return this.#outbox.pending;
  }

  /** @returns {Record<string, Decision | undefined>} By call id, the choices that the server has not confirmed. */
  get decisions() {
    return this.#decisions.byCall;
  }

  /** Connect, and stay connected until `close()` or a refused token. */
  connect() {
    if (!this.#connection.isStopped) return;
    this.#signIn.reset();
    this.#connection.start();
  }

  /** Ask for at least this many of the entries before `firstIndex`. A `change` event follows. */
  loadEarlier(limit = 100) {
    if (this.firstIndex && this.#connection.isOpen) this.#connection.write({ type: "load_earlier", limit });
  }

  /** Turns go on at the server. The promises of messages that have not ended reject with `CLOSED`. */
  close() {
    this.#abandon();
    this.#connection.stop("closed");
  }

  /**
   * Leave this chat as `close()` does, and connect to another.
   * @param {string | null} sessionId
   */
  open(sessionId) {
    if (sessionId && sessionId === this.sessionId) return this.connect();
    this.#abandon();
    if (this.#connection.isStopped) this.#signIn.reset();
    this.sessionId = sessionId;
    this.#outbox.moveTo(sessionId);
    this.entries = [];
    this.firstIndex = 0;
    this.retrying = false;
    this.agent = DEFAULT_AGENT;
    this.heldBy = null;
    this.#running = this.#startedId = null;
    this.#queued.clear();
    this.#connection.start();
  }

  /**
   * Send a message, now or as soon as there is a connection.
   * @param {string} content
   * @param {SendOptions} [options]
   * @returns {Promise<StreamEnd>} Its ending, with the `error` of one that failed or was refused.
   */
  send(content, { attachments = [], ifBusy, agent, context = this.context } = {}) {
    const value = typeof context === "function" ? context() : context;
    if (value instanceof Promise) throw new TypeError("The context must be JSON, not a promise of it.");
    const choices = { ifBusy, agent, context: value ?? undefined, clientTools: this.#tools.offered };
    // A copy, since a message that waits for a connection must keep the context that it was written in.
    const ending = this.#outbox.add("user_message", content, [...attachments], JSON.parse(JSON.stringify(choices)));
    this.#flush();
    this.#emit("change");
    return ending;
  }

  /**
   * Run a tool in this page when the model calls it. It replaces any tool of the same name.
   * @template [Input=Record<string, unknown>]
   * @param {BrowserTool<Input>} tool
   * @returns {() => void} A function that unregisters it.
   */
  registerTool(tool) {
    const unregister = this.#tools.register(/** @type {BrowserTool<any>} */ (tool));
    this.#attendCalls();
    return unregister;
  }

  /**
   * Go on with the last turn, which failed. No tool runs again.
   * @returns {Promise<StreamEnd>} The retry's ending, as for `send`.
   */
  retry() {
    const ending = this.#outbox.add("retry", "", [], {});
    this.#flush();
    this.#emit("change");
    return ending;
  }

  /** Stop the running turn. Asked while offline, it never stops a turn that another tab starts later. */
  stop() {
    const turn = this.#running;
    const own = this.#outbox.ids;
    this.#stops.push(() => this.#running === null || this.#running === turn || own.includes(this.#running));
    // A decision that has not left yet would be sent first, and start what the user now wants stopped.
    const dropped = this.#decisions.drop(({ sentBytes }) => !sentBytes);
    this.#flush();
    if (dropped.length) this.#emit("change");
  }

  /** @param {string} toolCallId @param {Verdict} verdict @param {string} [reason] */
  decide(toolCallId, verdict, reason) {
    this.#choose(toolCallId, { verdict, reason });
  }

  /** @param {string} toolCallId @param {string | string[]} content */
  answer(toolCallId, content) {
    this.#choose(toolCallId, { content });
  }

  /** A later choice replaces one that has not reached the server. @param {string} id @param {Decision} decision */
  #choose(id, decision) {
    this.#decisions.choose(id, decision, this.entries);
    this.#flush();
    this.#emit("change");
  }

  /**
   * The user's chats, last active first. For the next page, `before` is the last of them.
   * @param {{limit?: number, before?: {updatedAt: string, sessionId: string}}} [page]
   * @returns {Promise<Conversation[]>}
   */
  async list({ limit, before } = {}) {
    const query = new URLSearchParams(
      before ? { beforeUpdatedAt: before.updatedAt, beforeSessionId: before.sessionId } : {},
    );
    if (limit !== undefined) query.set("limit", String(limit));
    return (await (await this.request(`chats?${query}`)).json()).conversations;
  }

  /**
   * A chat, the one that it was forked from and their other forks, oldest first.
   * @param {string | null} [id] @returns {Promise<Conversation[]>}
   */
  async versions(id = this.sessionId) {
    return (await (await this.request(`${chatPath(id)}/versions`)).json()).conversations;
  }

  /** @param {string} id @param {string} title @returns {Promise<string>} The title as it was stored. */
  async rename(id, title) {
    return (await (await this.request(chatPath(id), json("PATCH", { title }))).json()).title;
  }

  /**
   * Erasing the open chat opens a new one.
   * @param {string} id
   */
  async erase(id) {
    this.#erasing = id;
    try {
      await this.request(chatPath(id), { method: "DELETE" });
    } finally {
      this.#erasing = null;
    }
    this.#saved?.removeChat(id);
    if (id === this.sessionId && this.status !== "closed") this.open(null);
  }

  /** @param {number} index @returns {Promise<string>} The id of a new chat with the entries before `index`. */
  async fork(index) {
    const response = await this.request(`${chatPath(this.sessionId)}/fork`, json("POST", { index }));
    return (await response.json()).id;
  }

  /**
   * Rate the answer at `index`, or with null take its rating back. The server must have staff on.
   * @param {number} index @param {Rating | null} rating @param {string} [comment] @returns {Promise<Feedback>}
   */
  async rate(index, rating, comment) {
    const path = `${chatPath(this.sessionId)}/feedback`;
    return (await this.request(path, json("POST", { index, rating, comment }))).json();
  }

  /** @returns {Promise<Feedback[]>} The latest rating of each rated answer in the open chat. */
  async ratings() {
    return (await (await this.request(`${chatPath(this.sessionId)}/feedback`)).json()).feedback;
  }

  /**
   * An attachment or a tool's file. A child's belong to the child's own session.
   * @param {string} fileId @param {string | null} [sessionId] @returns {Promise<Blob>}
   */
  async file(fileId, sessionId = this.sessionId) {
    return (await this.request(`${chatPath(sessionId)}/files/${encodeURIComponent(fileId)}`)).blob();
  }

  /**
   * `fetch` with the credential, for a path under the base address. Any failure is a `HalError`.
   * @param {string} path @param {RequestInit} [init] @returns {Promise<Response>}
   */
  request(path, init = {}) {
    return this.#http.request(path, init);
  }

  // What comes in

  /** Take on the server's state in one step. @param {Frame[]} frames */
  #join(frames) {
    const { signal } = this.#connection;
    const connected = /** @type {Connected} */ (frames[0]);
    const live = frames.splice(1 + (connected.entryCount ?? 0) - (connected.firstIndex ?? 0));
    while (live[0]?.type === "tool_status" || live[0]?.type === "child") frames.push(...live.splice(0, 1));

    const { entries: before, sessionId: wanted } = this;
    this.entries = rejoined(frames, before);
    this.firstIndex = connected.firstIndex ?? 0;
    const changed = [...this.entries.keys()].filter(
      (index) => index >= this.firstIndex && this.entries[index] !== before[index],
    );
    const asked = this.entries.flatMap((entry) => (entry?.role === "user" ? [entry.messageId] : []));
    this.#greet(connected, asked.at(-1) ?? null);
    this.#outbox.join(connected, wanted, asked);
    const isLate = this.#decisions.dropLapsed(this.entries);

    const report = (/** @type {HalError} */ error) => this.#emit("error", errorFrame(error));
    const steps = [
      ...frames.map((frame) => () => this.#emit("frame", frame)),
      ...changed.map((index) => () => this.#emit("entry", index)),
      () => this.#emit("change"),
      () => before.length && !connected.resumed && report(new HalError("NOT_FOUND", CHAT_GONE)),
      () => isLate && report(new HalError("INVALID_MESSAGE", DECISION_LATE)),
      ...live.map((frame) => () => this.#receive(frame)),
      () => this.#flush(),
      () => this.#attendCalls(),
      () => this.#sendSaved(),
    ];
    for (const step of steps) if (!signal.aborted) step(); // A listener may have left the chat.
  }

  /** @param {Connected} connected @param {string | null} latest The id of the chat's latest message. */
  #greet(connected, latest) {
    if (this.userKey && this.userKey !== connected.userKey) this.#dropCommands();
    this.userKey = connected.userKey;
    this.#signIn.confirm(connected.userKey);
    this.sessionId = connected.sessionId;
    this.retrying = false;
    this.examplePrompts = connected.examplePrompts;
    this.agent = connected.agent || DEFAULT_AGENT;
    this.agents = connected.agents ?? {};
    this.heldBy = connected.heldBy ?? null;
    this.#queued = new Set(connected.queued);
    this.#startedId = connected.startedId ?? null;
    const isBetweenTurns = latest === connected.lastTurn?.messageId && this.#queued.size > 0;
    this.#running = this.#startedId ?? (connected.busy && !isBetweenTurns ? latest : null);
  }

  /** @param {Frame} frame */
  #receive(frame) {
    const { signal } = this.#connection;
    // An earlier entry is no news. It is announced when all that were asked for have come.
    if (isEntryFrame(frame) && frame.index < this.firstIndex) return applyFrame(this.entries, frame);
    const cause = this.#cause;
    this.#cause = frame.type === "error" ? frame : undefined;
    // An error does not say which frame it refuses, so any decision that is on its way may have to be made again.
    if (frame.type === "error") this.#decisions.drop(({ sentBytes }) => sentBytes > 0);
    if (isEntryFrame(frame)) {
      this.retrying = false;
      applyFrame(this.entries, frame);
      const entry = this.entries[frame.index];
      if (frame.type === "entry_upsert" && entry?.role === "user") {
        this.agent = this.#outbox.agentOf(entry.messageId) || this.agent;
        this.#running = this.#startedId ?? entry.messageId;
        this.#queued.delete(entry.messageId);
        this.#outbox.advance(entry.messageId, "shown");
      }
      if (innermost(frame).type === "tool_status") this.#decisions.dropLapsed(this.entries);
      this.#emit("entry", frame.index);
      if (frame.type === "tool_status") this.#attendCalls();
    } else if (frame.type === "earlier_loaded") {
      const end = this.firstIndex;
      this.firstIndex = frame.firstIndex;
      for (let index = frame.firstIndex; index < end; index++) this.#emit("entry", index);
    } else if (frame.type === "model_retrying") {
      this.retrying = true;
    } else if (frame.type === "message_queued") {
      this.#queued.add(frame.messageId);
      this.#outbox.advance(frame.messageId, "queued");
    } else if (frame.type === "turn_resumed") {
      this.#running = this.#startedId = frame.messageId;
      this.#outbox.advance(frame.messageId, "shown");
    } else if (frame.type === "chat_held") {
      this.heldBy = frame.heldBy;
    } else if (frame.type === "stream_end") {
      this.#end(cause ? { ...frame, error: cause } : frame);
    } else if (frame.type === "error" && !(frame.code === "NOT_FOUND" && this.#erasing === this.sessionId)) {
      this.#emit("error", frame);
    }
    if (signal.aborted) return;
    this.#emit("frame", frame);
    if (innermost(frame).type !== "entry_delta" && frame.type !== "pong") this.#emit("change");
  }

  /** @param {StreamEnd} end */
  #end(end) {
    if (end.turnId) {
      if (end.messageId === this.#running) this.#running = this.#startedId = null;
      this.retrying &&= this.#running !== null;
      this.#queued.delete(end.messageId);
    }
    this.#outbox.end(end);
  }

  /** @param {number} code */
  #socketClosed(code) {
    if (code === 1000 && this.#cause?.code === "NOT_FOUND") return this.open(null);
    // A decision that may have been too large would close the next socket too.
    this.#decisions.drop(({ sentBytes }) => sentBytes > (code === 1009 ? 0 : LARGE_BYTES));
    this.#outbox.refuseOversized(code);
  }

  #attemptEnded() {
    this.#cause = undefined;
    this.#outbox.markUnsent();
    this.#decisions.markUnsent();
    this.#courier?.stop();
  }

  // What goes out

  #address() {
    const url = new URL(`${this.#base.replace(/^http/, "ws")}/ws`);
    url.searchParams.set("protocol", "2");
    if (this.sessionId) url.searchParams.set("sessionId", this.sessionId);
    // Only the whole chat can show that a message which has not ended here was answered long ago.
    if (this.#tail && !this.#outbox.ids.length) {
      url.searchParams.set("tail", String(Math.max(this.#tail, this.entries.length - this.firstIndex)));
    }
    if (this.wantsHtml) url.searchParams.set("html", "true");
    return url;
  }

  /** Send what this socket has not carried yet. Decisions go first, since a message withdraws calls that wait. */
  #flush() {
    this.#decisions.flush(this.#connection);
    this.#outbox.flush();
    if (!this.#connection.isOpen) return;
    for (const applies of this.#stops.splice(0)) if (applies()) this.#connection.write({ type: "stop" });
  }

  #attendCalls() {
    if (!this.#connection.isOpen || !this.sessionId) return;
    const isSender = this.#running !== null && this.#outbox.ids.includes(this.#running);
    this.#tools.attend(this.sessionId, this.entries, isSender, this.#connection.signal);
  }

  #abandon() {
    this.#outbox.abandon();
    this.#dropCommands();
  }

  #dropCommands() {
    this.#stops = [];
    this.#decisions.drop(() => true);
  }

  // Messages that outlast the page

  /** The user's saved messages show even while the server cannot be reached. */
  #showSaved() {
    this.#outbox.saveWriter();
    if (this.#outbox.restore(this.sessionId, null)) this.#emit("change");
  }

  /** Send the user's saved messages: the open chat's here, and each other chat's by the courier. */
  #sendSaved() {
    if (!this.#courier || this.#courier.isOut || !this.#connection.isOpen) return;
    const { signal } = this.#connection;
    if (this.#outbox.restore(this.sessionId, this.#queued)) this.#emit("change");
    if (!signal.aborted) this.#courier.start(this.#outbox.ids);
  }

  /** @param {string | null} sessionId @returns {HalClient} */
  #courierFor(sessionId) {
    const client = new HalClient({ url: this.#base, sessionId, storage: true });
    client.#courier = null;
    client.#outbox.isUnattended = true;
    client.#signIn.copy(this.#signIn);
    client.#connection.start();
    return client;
  }

  /** @template {keyof EventDetails} Type @param {Type} type @param {EventDetails[Type]} [detail] */
  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}
