/** A HAL Engine chat as state and events. It outlasts lost links and restarts, and sends each message once. */

/**
 * @typedef {"connecting" | "open" | "reconnecting" | "unauthorized" | "closed"} Status
 * @typedef {string | null | undefined} Token
 * @typedef {"queue" | "reject" | "interject" | "replace"} IfBusy
 * @typedef {"allow" | "deny" | "allow_and_remember"} Verdict
 * @typedef {"up" | "down"} Rating
 * @typedef {{index: number, rating: Rating | null, comment?: string}} Feedback
 * @typedef {{id: string, name: string, mediaType: string, size: number}} Attachment
 * @typedef {{role: "user", timestamp: string, content: string, messageId: string,
 *   schedule?: string, attachments?: Attachment[], notes?: Record<string, Record<string, unknown>>}} UserEntry
 * @typedef {{role: "assistant" | "thinking", timestamp: string, content: string, isStreaming: boolean,
 *   truncated?: boolean, author?: string}} TextEntry
 * @typedef {{toolCallId: string, status: "running" | "awaiting_approval" | "awaiting_answer" | "done" |
 *   "awaiting_staff" | "failed" | "denied" | "interrupted", review?: Review, progress?: string,
 *   question?: string, options?: string[], multiple?: boolean, expiresAt?: string, reason?: string,
 *   files?: Attachment[], child?: Child}} ToolState
 * @typedef {{expiresAt?: string, verdict?: "allow" | "deny" | "expired" | "withdrawn", author?: string,
 *   reason?: string}} Review
 * @typedef {{sessionId: string, turnId: string, agent: string}} Child
 * @typedef {{role: "tool", timestamp: string, toolName: string, toolInput: Record<string, unknown>,
 *   entries?: (Entry | null)[]} & ToolState} ToolEntry
 * @typedef {UserEntry | TextEntry | ToolEntry} Entry
 * @typedef {{id: string, content: string, attachments: File[], queued: boolean}} Pending
 * @typedef {{sessionId: string, title: string, preview: string, entryCount: number, createdAt: string,
 *   updatedAt: string}} Conversation
 * @typedef {{type: "error", code: string, message: string, retryAfterMs?: number}} ErrorFrame
 * @typedef {{type: "stream_end", status: "done" | "stopped" | "failed" | "rejected", messageId: string,
 *   turnId?: string, usage?: Record<string, number | boolean>, error?: ErrorFrame}} StreamEnd
 * @typedef {{type: "connected", sessionId: string, examplePrompts: string[], resumed: boolean,
 *   busy: boolean, queued: string[], entryCount?: number, lastTurn?: Omit<StreamEnd, "type">,
 *   startedId?: string, heldBy?: string, agent?: string, agents?: Record<string, string>}} Connected
 * @typedef {{type: "entry_upsert", index: number, entry: Entry} | {type: "entry_skip", index: number} |
 *   {type: "entry_delta", index: number, delta: string} | {type: "entry_commit", index: number} |
 *   {type: "entry_note", index: number, name: string, data: Record<string, unknown>} |
 *   {type: "child", index: number, agent: string, turnId: string, frame: Frame} |
 *   {type: "tool_status", index: number} & ToolState} EntryFrame
 * @typedef {EntryFrame | Connected | StreamEnd | ErrorFrame | {type: "message_queued", messageId: string} |
 *   {type: "turn_resumed", messageId: string, turnId: string} |
 *   {type: "chat_held", heldBy: string | null} | {type: "chat_titled", title: string} |
 *   {type: "pong", timestamp: number | string}} Frame
 */

/**
 * @typedef {object} Outgoing A message or a retry that has not ended.
 * @property {"user_message" | "retry"} type
 * @property {Pending} message A retry's has only an id.
 * @property {{ifBusy?: IfBusy | undefined, agent?: string | undefined, context?: unknown}} choices
 * @property {{name: string, data: string}[] | null} uploads Null while the files are being read.
 * @property {"new" | "queued" | "shown"} stage How far the server is known to have got with it.
 * @property {number} sentBytes Its size on the current socket, or 0 if it is still to be sent there.
 * @property {number} failures
 * @property {(end: StreamEnd) => void} resolve
 * @property {(error: Error) => void} reject
 */

const HEARTBEAT_MS = 10_000;
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 15_000;
const REMEMBERED_ENDINGS = 100;
const LARGE_BYTES = 1_000_000;
const LARGE_TRIES = 3;
const SUBPROTOCOL = "hal.v1";
const DEFAULT_AGENT = "default";
const ENTRY_FRAMES = ["entry_upsert", "entry_skip", "entry_delta", "entry_commit", "entry_note", "tool_status"];

export class HalError extends Error {
  /** @param {string} code @param {string} message @param {number} [retryAfterMs] */
  constructor(code, message, retryAfterMs) {
    super(message);
    this.name = "HalError";
    this.code = code;
    this.retryAfterMs = retryAfterMs;
  }
}

export class HalClient extends EventTarget {
  /** @type {Status} */
  status = "closed";
  /** @type {string | null} */
  sessionId;
  /** @type {(Entry | null)[]} By the server's index. An entry that changes is replaced, never mutated. */
  entries = [];
  /** @type {string[]} */
  examplePrompts = [];
  /** The open chat's agent. */
  agent = DEFAULT_AGENT;
  /** @type {Record<string, string>} The others that a new chat may choose, with their descriptions. */
  agents = {};
  /** @type {string | null} The name of the person who answers in place of the model, if one does. */
  heldBy = null;

  #base;
  #token;
  /** @type {Map<string, Outgoing>} */
  #outbox = new Map();
  /** @type {{frame: object, applies: () => boolean}[]} */
  #commands = [];
  /** @type {string | null} `#startedId`, or else the id of the running turn's latest message. */
  #running = null;
  /** @type {string | null} The id of the running turn if it has no user entry, as for a retry. */
  #startedId = null;
  /** @type {Set<string>} */
  #queued = new Set();
  /** @type {WebSocket | null} */
  #socket = null;
  /** Aborting it ends the current attempt's socket, timers and listeners. */
  #attempt = new AbortController();
  #failures = 0;
  /** @type {ErrorFrame | undefined} The latest frame, if it was an error. It explains what comes next. */
  #cause;
  #largestCommand = 0;
  /** @type {string | null} */
  #erasing = null;

  /**
   * @param {object} [options]
   * @param {string | URL} [options.url] The engine's base address. By default, where this module came from.
   * @param {Token | (() => Token | Promise<Token>)} [options.token] Without one, cookies are sent.
   * @param {string | null} [options.sessionId]
   */
  constructor({ url = new URL("..", import.meta.url), token, sessionId = null } = {}) {
    super();
    const { origin, pathname } = new URL(url, document.baseURI);
    this.#base = origin + pathname.replace(/\/+$/, "");
    this.#token = token;
    this.sessionId = sessionId;
  }

  /** Whether a turn is unfinished or a message is queued, whichever tab sent it, or a retry is on its way. */
  get busy() {
    const isRetrying = [...this.#outbox.values()].some(({ type }) => type === "retry");
    return this.#running !== null || this.#queued.size > 0 || isRetrying;
  }

  /** @returns {Pending[]} The messages from this client whose entries have not appeared. */
  get pending() {
    return [...this.#outbox.values()]
      .filter(({ type, stage }) => type === "user_message" && stage !== "shown")
      .map(({ message, stage }) => ({ ...message, queued: stage === "queued" }));
  }

  /** Connect, and stay connected until `close()` or a refused token. */
  connect() {
    if (this.status !== "closed" && this.status !== "unauthorized") return;
    this.#failures = 0;
    this.#dial("connecting");
  }

  /** Turns go on at the server. The promises of messages that have not ended reject with `CLOSED`. */
  close() {
    this.#abandon();
    this.#restart();
    this.#setStatus("closed");
  }

  /**
   * Leave this chat as `close()` does, and connect to another.
   * @param {string | null} sessionId
   */
  open(sessionId) {
    if (sessionId && sessionId === this.sessionId) return this.connect();
    this.#abandon();
    this.sessionId = sessionId;
    this.entries = [];
    this.agent = DEFAULT_AGENT;
    this.heldBy = null;
    this.#running = this.#startedId = null;
    this.#queued.clear();
    this.#failures = 0;
    this.#dial("connecting");
  }

  /**
   * Send a message, now or as soon as there is a connection.
   * @param {string} content
   * @param {{attachments?: Iterable<File>, ifBusy?: IfBusy, agent?: string, context?: unknown}} [options]
   *   `context` is JSON for the model and the tools, such as the page that is open.
   * @returns {Promise<StreamEnd>} Its ending, with the `error` of one that failed or was refused.
   */
  send(content, { attachments = [], ifBusy, agent, context } = {}) {
    // A copy, since a message that waits for a connection must keep the context that it was written in.
    const copy = JSON.parse(JSON.stringify(context ?? null)) ?? undefined;
    return this.#submit("user_message", content, [...attachments], { ifBusy, agent, context: copy });
  }

  /**
   * Go on with the last turn, which failed. No tool runs again.
   * @returns {Promise<StreamEnd>} The retry's ending, as for `send`.
   */
  retry() {
    return this.#submit("retry", "", [], {});
  }

  /**
   * @param {Outgoing["type"]} type @param {string} content @param {File[]} attachments
   * @param {Outgoing["choices"]} choices
   */
  #submit(type, content, attachments, choices) {
    const message = { id: randomId(), content, attachments, queued: false };
    /** @type {Promise<StreamEnd>} */
    const ending = new Promise((resolve, reject) => {
      const uploads = message.attachments.length ? null : [];
      /** @type {Outgoing} */
      const outgoing = { type, message, choices, uploads, stage: "new", sentBytes: 0, failures: 0, resolve, reject };
      this.#outbox.set(message.id, outgoing);
      if (!uploads) this.#readFiles(outgoing);
    });
    ending.catch(() => {}); // A caller may ignore the ending.
    this.#flush();
    this.#emit("change");
    return ending;
  }

  /** Stop the running turn. Asked while offline, it never stops a turn that another tab starts later. */
  stop() {
    const turn = this.#running;
    const own = [...this.#outbox.keys()];
    const applies = () => this.#running === null || this.#running === turn || own.includes(this.#running);
    this.#command({ type: "stop" }, applies);
  }

  /** @param {string} toolCallId @param {Verdict} verdict @param {string} [reason] */
  decide(toolCallId, verdict, reason) {
    this.#command({ type: "decision", toolCallId, verdict, reason });
  }

  /** @param {string} toolCallId @param {string | string[]} content */
  answer(toolCallId, content) {
    this.#command({ type: "answer", toolCallId, content });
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
  async request(path, init = {}) {
    return this.#fetch(path, init, await this.#credential());
  }

  /** @param {string} path @param {RequestInit} init @param {Token} token */
  async #fetch(path, init, token) {
    const headers = new Headers(init.headers);
    if (token) headers.set("Authorization", `Bearer ${token}`);
    const url = `${this.#base}/${path.replace(/^\//, "")}`;
    const credentials = token ? "same-origin" : "include";
    const response = await fetch(url, { credentials, ...init, headers }).catch((error) => {
      throw init.signal?.aborted
        ? error
        : new HalError("SERVICE_UNAVAILABLE", "The server cannot be reached.");
    });
    if (response.ok) return response;
    const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
    throw new HalError(
      body?.code ?? (response.status === 401 ? "UNAUTHORIZED" : "SERVER_ERROR"),
      body?.error ?? `The server answered with status ${response.status}.`,
      Number(response.headers.get("Retry-After")) * 1000 || undefined,
    );
  }

  async #credential() {
    const token = typeof this.#token === "function" ? await this.#token() : this.#token;
    if (token && (token === SUBPROTOCOL || !/^[\w!#$%&'*+.^`|~-]+$/.test(token))) {
      throw new HalError(
        "UNAUTHORIZED",
        "A browser cannot send this token: it must have no spaces, = or /. Use hex or unpadded base64url.",
      );
    }
    return token;
  }

  // The connection

  /**
   * End the current attempt.
   * @returns {AbortSignal} The next one's signal.
   */
  #restart() {
    this.#attempt.abort();
    this.#attempt = new AbortController();
    this.#socket?.close();
    this.#socket = null;
    this.#cause = undefined;
    this.#largestCommand = 0;
    for (const outgoing of this.#outbox.values()) outgoing.sentBytes = 0;
    return this.#attempt.signal;
  }

  /** @param {Status} status */
  async #dial(status) {
    const signal = this.#restart();
    this.#setStatus(status);
    try {
      const token = await this.#credential();
      if (signal.aborted) return;
      const query = this.sessionId ? `?sessionId=${encodeURIComponent(this.sessionId)}` : "";
      const url = `${this.#base.replace(/^http/, "ws")}/ws${query}`;
      this.#socket = new WebSocket(url, token ? [SUBPROTOCOL, token] : [SUBPROTOCOL]);
      this.#listen(this.#socket, token, signal);
      this.#watch(this.#socket, signal);
    } catch (error) {
      if (signal.aborted) return;
      const frame = errorFrame(error);
      if (frame.code === "UNAUTHORIZED") return this.#refused(frame);
      this.#reconnect();
      this.#emit("error", frame);
    }
  }

  /** @param {WebSocket} socket @param {Token} token @param {AbortSignal} signal */
  #listen(socket, token, signal) {
    /** @type {Frame[]} A rejoin is held back until it is whole, so that nothing flickers. */
    const held = [];
    let isGreeted = false;

    /** @param {MessageEvent<string>} event */
    const onMessage = ({ data }) => {
      const frame = /** @type {Frame} */ (JSON.parse(data));
      isGreeted = true;
      if (this.status === "open") return this.#receive(frame);
      held.push(frame);
      // The server reads nothing until it has sent the whole rejoin, so a pong marks the end of it.
      if (frame.type === "connected" && frame.resumed) return ping(socket);
      if (frame.type === "connected" || frame.type === "pong") this.#join(held.splice(0), signal);
    };

    /** @param {CloseEvent} event */
    const onClose = async ({ code }) => {
      if (code === 1000 && this.#cause?.code === "NOT_FOUND") return this.open(null);
      this.#dropOversized(code);
      if (signal.aborted) return;
      if (isGreeted) return this.#reconnect();
      // A browser hides the status of a handshake, so ask over HTTP whether the token was at fault.
      const refusal = await this.#fetch("chats?limit=1", { signal }, token).then(() => null, errorFrame);
      if (signal.aborted) return;
      if (refusal?.code === "UNAUTHORIZED") this.#refused(refusal);
      else this.#reconnect(refusal?.retryAfterMs);
    };

    socket.addEventListener("message", onMessage, { signal });
    socket.addEventListener("close", onClose, { signal });
  }

  /**
   * Give up on a link that moves nothing from one heartbeat to the next.
   * @param {WebSocket} socket @param {AbortSignal} signal
   */
  #watch(socket, signal) {
    let isHeard = true;
    let unsent = 0;
    const timer = setInterval(() => {
      const isUploading = socket.bufferedAmount > 0 && socket.bufferedAmount !== unsent;
      if (!isHeard && !isUploading) return this.#reconnect();
      if (this.status === "open") {
        this.#failures = 0; // Not on opening: a server that accepts and then closes needs a pause too.
        ping(socket);
      }
      isHeard = false;
      unsent = socket.bufferedAmount;
    }, HEARTBEAT_MS);
    socket.addEventListener("message", () => (isHeard = true), { signal });
    signal.addEventListener("abort", () => clearInterval(timer));
  }

  #reconnect(atLeastMs = 0) {
    const signal = this.#restart();
    const dial = () => this.#dial("reconnecting");
    after(Math.max(atLeastMs, pause(this.#failures++)), signal, dial);
    addEventListener("online", dial, { signal });
    document.addEventListener("visibilitychange", () => document.hidden || dial(), { signal });
    this.#setStatus("reconnecting");
  }

  /** @param {ErrorFrame} error */
  #refused(error) {
    this.#restart();
    this.#setStatus("unauthorized");
    this.#emit("error", error);
  }

  // What comes in

  /**
   * Take on the server's state in one step.
   * @param {Frame[]} frames @param {AbortSignal} signal
   */
  #join(frames, signal) {
    const connected = /** @type {Connected} */ (frames[0]);
    const live = frames.splice(1 + (connected.entryCount ?? 0));
    while (live[0]?.type === "tool_status" || live[0]?.type === "child") frames.push(...live.splice(0, 1));

    const before = this.entries;
    /** @type {(Entry | null)[]} */
    const entries = [];
    for (const frame of frames) applyFrame(entries, frame);
    this.entries = entries.map((entry, index) =>
      fingerprint(entry) === fingerprint(before[index]) ? (before[index] ?? null) : entry,
    );
    const changed = [...entries.keys()].filter((index) => this.entries[index] !== before[index]);
    const asked = this.entries.flatMap((entry) => (entry?.role === "user" ? [entry.messageId] : []));
    const latest = asked.at(-1) ?? null;
    this.sessionId = connected.sessionId;
    this.examplePrompts = connected.examplePrompts;
    this.agent = connected.agent || DEFAULT_AGENT;
    this.agents = connected.agents ?? {};
    this.heldBy = connected.heldBy ?? null;
    this.#queued = new Set(connected.queued);
    this.#startedId = connected.startedId ?? null;
    const isBetweenTurns = latest === connected.lastTurn?.messageId && this.#queued.size > 0;
    this.#running = this.#startedId ?? (connected.busy && !isBetweenTurns ? latest : null);
    this.status = "open";

    const gone = new HalError("NOT_FOUND", "The server no longer has that chat, so this is a new one.");
    for (const [id, outgoing] of this.#outbox) {
      const place = asked.indexOf(id);
      if (!connected.resumed && outgoing.stage !== "new") {
        this.#take(id)?.reject(gone);
      } else if (place >= 0 && asked.length - place > REMEMBERED_ENDINGS) {
        // The server has forgotten the id, so sending it again would start a second turn.
        this.#take(id)?.reject(new HalError("NOT_FOUND", "The message ended too long ago to say how."));
      } else if (place >= 0 || this.#queued.has(id)) {
        this.#advance(id, place >= 0 ? "shown" : "queued");
      }
    }

    const steps = [
      ...frames.map((frame) => () => this.#emit("frame", frame)),
      ...changed.map((index) => () => this.#emit("entry", index)),
      () => this.#emit("change"),
      () => before.length && !connected.resumed && this.#emit("error", errorFrame(gone)),
      ...live.map((frame) => () => this.#receive(frame)),
      () => this.#flush(),
    ];
    for (const step of steps) if (!signal.aborted) step(); // A listener may have left the chat.
  }

  /** @param {Frame} frame */
  #receive(frame) {
    const { signal } = this.#attempt;
    const cause = this.#cause;
    this.#cause = frame.type === "error" ? frame : undefined;
    if (isEntryFrame(frame)) {
      const entry = (this.entries[frame.index] = applied(this.entries[frame.index], frame));
      if (frame.type === "entry_upsert" && entry?.role === "user") {
        this.agent = this.#outbox.get(entry.messageId)?.choices.agent || this.agent;
        this.#running = this.#startedId ?? entry.messageId;
        this.#queued.delete(entry.messageId);
        this.#advance(entry.messageId, "shown");
      }
      this.#emit("entry", frame.index);
    } else if (frame.type === "message_queued") {
      this.#queued.add(frame.messageId);
      this.#advance(frame.messageId, "queued");
    } else if (frame.type === "turn_resumed") {
      this.#running = this.#startedId = frame.messageId;
      this.#advance(frame.messageId, "shown");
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
    const outgoing = this.#outbox.get(end.messageId);
    const mayHaveTurn = end.status === "failed" || outgoing?.stage !== "new";
    if (end.turnId) {
      if (end.messageId === this.#running) this.#running = this.#startedId = null;
      this.#queued.delete(end.messageId);
    } else if (outgoing && mayHaveTurn && end.error?.code !== "INVALID_MESSAGE") {
      // Not the turn's ending: the store failed during the write, or only a repeat was refused.
      const wait = Math.max(end.error?.retryAfterMs ?? 0, pause(outgoing.failures++));
      return after(wait, this.#attempt.signal, () => {
        outgoing.sentBytes = 0;
        this.#flush();
      });
    }
    this.#take(end.messageId)?.resolve(end);
  }

  // What goes out

  /** Send what this socket has not carried yet, in the order in which it was asked for. */
  #flush() {
    if (this.status !== "open") return;
    for (const outgoing of this.#outbox.values()) {
      const { type, message, choices, uploads, sentBytes } = outgoing;
      if (!uploads) break;
      if (sentBytes) continue;
      const { id, content } = message;
      const fields = type === "retry" ? {} : { content, ...choices, attachments: uploads };
      outgoing.sentBytes = this.#write({ type, id, ...fields });
    }
    for (const { frame, applies } of this.#commands.splice(0)) {
      if (applies()) this.#largestCommand = Math.max(this.#largestCommand, this.#write(frame));
    }
  }

  /** @param {object} frame @returns {number} Its size in bytes. */
  #write(frame) {
    const text = JSON.stringify(frame);
    this.#socket?.send(text);
    return new Blob([text]).size;
  }

  /** @param {object} frame */
  #command(frame, applies = () => true) {
    this.#commands.push({ frame, applies });
    this.#flush();
  }

  /** @param {Outgoing} outgoing */
  async #readFiles(outgoing) {
    try {
      outgoing.uploads = await Promise.all(outgoing.message.attachments.map(upload));
    } catch (error) {
      this.#refuse(outgoing, errorFrame(error));
    }
    this.#flush();
  }

  /**
   * The server has the message, so a repeat needs no files.
   * @param {string} id @param {"queued" | "shown"} stage
   */
  #advance(id, stage) {
    const outgoing = this.#outbox.get(id);
    if (outgoing) Object.assign(outgoing, { stage, uploads: [] });
  }

  /**
   * If any frame was too large, the largest was.
   * @param {number} code
   */
  #dropOversized(code) {
    const [largest] = [...this.#outbox.values()]
      .filter(({ stage, sentBytes }) => stage === "new" && sentBytes > this.#largestCommand)
      .sort((a, b) => b.sentBytes - a.sentBytes);
    const error = errorFrame(new HalError("TOO_LARGE", "The message is too large to send."));
    if (code === 1009) return largest ? this.#refuse(largest, error) : this.#emit("error", error);
    // A server that hangs up in mid-upload may reset the connection, and then its 1009 is lost.
    if (code === 1006 && largest && largest.sentBytes > LARGE_BYTES && ++largest.failures >= LARGE_TRIES) {
      this.#refuse(largest, error);
    }
  }

  /**
   * End a message as the server does when it refuses one.
   * @param {Outgoing} outgoing @param {ErrorFrame} error
   */
  #refuse({ message }, error) {
    this.#take(message.id)?.resolve({ type: "stream_end", status: "rejected", messageId: message.id, error });
    this.#emit("error", error);
    this.#emit("change");
  }

  #abandon() {
    const error = new HalError("CLOSED", "The chat was left before the message ended.");
    for (const id of this.#outbox.keys()) this.#take(id)?.reject(error);
    this.#commands = [];
  }

  /** @param {string} id */
  #take(id) {
    const outgoing = this.#outbox.get(id);
    this.#outbox.delete(id);
    return outgoing;
  }

  /** @param {Status} status */
  #setStatus(status) {
    this.status = status;
    this.#emit("change");
  }

  /** @param {"change" | "entry" | "error" | "frame"} type @param {unknown} [detail] */
  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

/**
 * Bring a list of entries up to date with a frame, as from an event stream. Other frames change nothing.
 * @param {(Entry | null)[]} entries @param {Frame} frame
 */
export function applyFrame(entries, frame) {
  if (isEntryFrame(frame)) entries[frame.index] = applied(entries[frame.index], frame);
}

/** @param {Frame} frame @returns {frame is EntryFrame} */
function isEntryFrame(frame) {
  return ENTRY_FRAMES.includes(innermost(frame).type);
}

/** @param {Frame} frame @returns {Frame} */
function innermost(frame) {
  return frame.type === "child" ? innermost(frame.frame) : frame;
}

/** @param {Entry | null | undefined} entry @param {EntryFrame} frame @returns {Entry | null} */
function applied(entry, frame) {
  if (frame.type === "entry_upsert") return frame.entry;
  if (frame.type === "entry_skip" || !entry) return null;
  if (frame.type === "entry_note") {
    return entry.role === "user" ? { ...entry, notes: { ...entry.notes, [frame.name]: frame.data } } : entry;
  }
  if (entry.role === "user") return entry;
  if (entry.role !== "tool") {
    return frame.type === "entry_delta"
      ? { ...entry, content: entry.content + frame.delta }
      : { ...entry, isStreaming: false };
  }
  if (frame.type === "child" && isEntryFrame(frame.frame)) {
    const entries = [...(entry.entries ?? [])];
    entries[frame.frame.index] = applied(entries[frame.frame.index], frame.frame);
    return { ...entry, entries };
  }
  if (frame.type !== "tool_status") return entry;
  const { role, timestamp, toolName, toolInput, child, entries, review } = entry;
  const { type, index, ...state } = frame;
  const kept = { ...(child && { child }), ...(entries && { entries }), ...(review && { review }) };
  return { role, timestamp, toolName, toolInput, ...kept, ...state };
}

/**
 * Equal for equal entries, whatever the order of their keys.
 * @param {Entry | null | undefined} entry
 */
function fingerprint(entry) {
  return JSON.stringify(entry, (_, value) =>
    value && typeof value === "object" && !Array.isArray(value)
      ? Object.fromEntries(Object.entries(value).sort(([a], [b]) => (a < b ? -1 : 1)))
      : value,
  );
}

/** @param {unknown} error @returns {ErrorFrame} */
function errorFrame(error) {
  const { code, message, retryAfterMs } =
    error instanceof HalError ? error : new HalError("SERVICE_UNAVAILABLE", `Could not connect: ${error}`);
  return { type: "error", code, message, ...(retryAfterMs ? { retryAfterMs } : {}) };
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

/** Pages on plain http have no `crypto.randomUUID`. */
function randomId() {
  return Array.from(crypto.getRandomValues(new Uint8Array(16)), (n) => n.toString(16).padStart(2, "0")).join(
    "",
  );
}

/**
 * Jitter keeps a restarted server's clients from all returning at once.
 * @param {number} failures
 */
function pause(failures) {
  return Math.min(FIRST_PAUSE_MS * 2 ** failures, LONGEST_PAUSE_MS) * (0.5 + Math.random() / 2);
}

/** @param {number} ms @param {AbortSignal} signal @param {() => void} action */
function after(ms, signal, action) {
  const timer = setTimeout(action, ms);
  signal.addEventListener("abort", () => clearTimeout(timer));
}

/** @param {WebSocket} socket */
function ping(socket) {
  socket.send(JSON.stringify({ type: "ping", timestamp: Date.now() }));
}

/** @param {string | null} id */
function chatPath(id) {
  if (!id) throw new HalError("NOT_FOUND", "No chat is open.");
  return `chats/${encodeURIComponent(id)}`;
}

/** @param {string} method @param {object} body @returns {RequestInit} */
function json(method, body) {
  return { method, headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
}
