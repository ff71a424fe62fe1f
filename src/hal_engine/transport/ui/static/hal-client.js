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
 * @typedef {"running" | "awaiting_approval" | "awaiting_answer" | "awaiting_staff" | "awaiting_client" |
 *   "done" | "failed" | "denied" | "interrupted"} ToolStatus
 * @typedef {{toolCallId: string, status: ToolStatus, review?: Review, progress?: string, question?: string,
 *   options?: string[], multiple?: boolean, expiresAt?: string, reason?: string, files?: Attachment[],
 *   child?: Child, data?: unknown, tab?: string}} ToolState
 * @typedef {{expiresAt?: string, verdict?: "allow" | "deny" | "expired" | "withdrawn", author?: string,
 *   reason?: string}} Review
 * @typedef {{sessionId: string, turnId: string, agent: string}} Child
 * @typedef {{role: "tool", timestamp: string, toolName: string, toolInput: Record<string, unknown>,
 *   entries?: (Entry | null)[]} & ToolState} ToolEntry
 * @typedef {UserEntry | TextEntry | ToolEntry} Entry
 * @typedef {{id: string, content: string, attachments: File[]}} Message
 * @typedef {Message & {queued: boolean, saved: boolean}} Pending
 * @typedef {{verdict?: Verdict, reason?: string | undefined, content?: string | string[]}} Decision
 * @typedef {{sessionId: string, title: string, preview: string, entryCount: number, createdAt: string,
 *   updatedAt: string, family: string, waiting?: boolean}} Conversation
 * @typedef {{type: "error", code: string, message: string, retryAfterMs?: number}} ErrorFrame
 * @typedef {{inputTokens: number, outputTokens: number, cachedTokens: number, cacheWriteTokens: number,
 *   reasoningTokens: number, estimated: boolean}} Usage
 * @typedef {{type: "stream_end", status: "done" | "stopped" | "failed" | "rejected", messageId: string,
 *   turnId?: string, usage?: Usage, error?: ErrorFrame}} StreamEnd
 * @typedef {{type: "connected", sessionId: string, userKey: string, message: string, examplePrompts: string[],
 *   resumed: boolean, busy: boolean, queued: string[], entryCount?: number, lastTurn?: Omit<StreamEnd, "type">,
 *   startedId?: string, heldBy?: string, agent?: string, agents?: Record<string, string>}} Connected
 * @typedef {{type: "entry_upsert", index: number, entry: Entry} | {type: "entry_skip", index: number} |
 *   {type: "entry_delta", index: number, delta: string} | {type: "entry_commit", index: number} |
 *   {type: "entry_note", index: number, name: string, data: Record<string, unknown>} |
 *   {type: "child", index: number, agent: string, turnId: string, frame: Frame} |
 *   {type: "tool_status", index: number, toolInput?: Record<string, unknown>} & ToolState} EntryFrame
 * @typedef {EntryFrame | Connected | StreamEnd | ErrorFrame | {type: "message_queued", messageId: string} |
 *   {type: "turn_resumed", messageId: string, turnId: string} | {type: "model_retrying"} |
 *   {type: "chat_held", heldBy: string | null} | {type: "chat_titled", title: string} |
 *   {type: "conversation_list", conversations: Conversation[]} |
 *   {type: "pong", timestamp: number | string}} Frame
 */

/**
 * @typedef {object} Options
 * @property {string | URL | undefined} [url] The engine's base address. By default, where this module came from.
 * @property {Token | (() => Token | Promise<Token>)} [token] Without one, cookies are sent.
 * @property {string | null | undefined} [sessionId] The chat to rejoin. By default, a new one.
 * @property {unknown} [context] JSON that goes with every message, or a function that returns it.
 * @property {boolean | {tenant?: string | undefined} | undefined} [guest] Without a token, sign in as a guest.
 * @property {boolean | undefined} [storage] Keep unsent messages in the browser's storage.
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
 * @typedef {{addEventListener: Listen, removeEventListener: Listen} & EventTarget} HalEventTarget
 */

/**
 * @typedef {object} Writer The sign-in under which a message was written.
 * @property {string | null} user The user's key, once the server has named it. All guests count as one user.
 * @property {string | null} token A digest of the token, which stands in until then.
 */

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

/**
 * @typedef {object} SavedMessage A message in the browser's storage.
 * @property {string} id
 * @property {string} content
 * @property {number} fileCount
 * @property {Outgoing["choices"]} choices
 * @property {Writer} writer
 * @property {number} writtenAt
 * @property {Outgoing["stage"]} stage
 * @property {string | null} sessionId Null for a new chat to which nothing has been sent.
 * @property {string} [tab] The client that held it last.
 * @property {number} [heldUntil] Until then, no other client takes it over.
 */

/**
 * @typedef {object} Unconfirmed A decision or an answer whose call still waits.
 * @property {Decision} decision
 * @property {string | undefined} expiresAt It tells this wait from a later one of the same call.
 * @property {number} sentBytes Its size on the current socket, or 0 if it is still to be sent there.
 * @property {boolean} wasSent
 */

const HEARTBEAT_MS = 10_000;
const FIRST_PAUSE_MS = 250;
const LONGEST_PAUSE_MS = 15_000;
const REMEMBERED_ENDINGS = 100;
const LARGE_BYTES = 1_000_000;
const LARGE_TRIES = 3;
const LONGEST_ERROR_CHARS = 2_000;
/** How long a tab waits before it claims a call of a turn that it did not start. */
const CLAIM_DELAY_MS = { visible: 400, hidden: 1_500 };
const CLAIM_AGAIN_MS = 3_000;
/** A hidden tab's timers may fire only once a minute, and it must still renew its lease in time. */
const LEASE_MS = 90_000;
/** Time for a write to `localStorage` to reach the other tabs. */
const STORAGE_LAG_MS = 100;
const DAY_MS = 86_400_000;
const SAVED_SEND_MS = DAY_MS;
const SAVED_KEEP_MS = 30 * DAY_MS;
/** Written inside `new URL`, it would make bundlers look for a file at that address. */
const MODULE_URL = import.meta.url;
const GUEST = "guest";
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

export class HalClient extends /** @type {new () => HalEventTarget} */ (EventTarget) {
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
  /** Whether the model call has failed and is being made again. */
  retrying = false;
  /** @type {string | null} Tells this user from others, as for keys in storage. It is no secret. */
  userKey = null;
  /** @type {unknown} JSON that goes with every message, or a function that returns it. */
  context;
  /** Whether answers come with their HTML. It is for the chat page's own modules, and may change with them. */
  wantsHtml = false;

  #base;
  #token;
  /** @type {GuestToken | null} */
  #guest;
  /** Whether a guest's token has been replaced since the last connection, so that it is replaced only once. */
  #hasNewGuest = false;
  /** @type {Token} The token of the latest connection. */
  #lastToken;
  /** @type {Writer} Messages share this object, so what is learnt about the sign-in holds for them too. */
  #writer = { user: null, token: null };
  #tools;
  /** @type {SavedMessages | null} */
  #saved;
  /** Whether the open chat is a new one to which nothing has been sent. */
  #isBlank;
  /** @type {HalClient | null} A second client, which is sending the saved messages of another chat. */
  #courier = null;
  #isCourier = false;
  /** @type {Set<string>} The saved messages that a courier has tried. */
  #couriered = new Set();
  /** @type {Map<string, Unconfirmed>} */
  #decisions = new Map();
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

  /** @param {Options} [options] */
  constructor({ url = new URL("..", MODULE_URL), token, sessionId = null, context, guest, storage } = {}) {
    super();
    // There is no document while a server renders the page.
    const { origin, pathname } = new URL(url, globalThis.document?.baseURI ?? MODULE_URL);
    this.#base = origin + pathname.replace(/\/+$/, "");
    this.#token = token;
    this.sessionId = sessionId;
    this.#isBlank = !sessionId;
    this.context = context;
    this.#guest = guest ? new GuestToken(this.#base, guest === true ? undefined : guest.tenant) : null;
    this.#saved = storage ? new SavedMessages(this.#base) : null;
    this.#tools = new BrowserTools({
      claim: (toolCallId, tab) => this.#write({ type: "claim", toolCallId, tab }),
      answer: (sessionId, answer) => this.#postAnswer(sessionId, answer),
    });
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
      .map(({ message, stage, isSaved = false }) => ({ ...message, queued: stage === "queued", saved: isSaved }));
  }

  /** @returns {Record<string, Decision | undefined>} By call id, the choices that the server has not confirmed. */
  get decisions() {
    return Object.fromEntries([...this.#decisions].map(([id, { decision }]) => [id, decision]));
  }

  /** Connect, and stay connected until `close()` or a refused token. */
  connect() {
    if (this.status !== "closed" && this.status !== "unauthorized") return;
    this.#failures = 0;
    this.#hasNewGuest = false;
    // Someone else may have signed in since the last connection.
    if (this.#writer.user || this.#writer.token) this.#writer = { user: null, token: null };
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
    if (this.status === "closed" || this.status === "unauthorized") this.#writer = { user: null, token: null };
    this.sessionId = sessionId;
    this.#isBlank = !sessionId;
    this.entries = [];
    this.retrying = false;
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
   * @param {SendOptions} [options]
   * @returns {Promise<StreamEnd>} Its ending, with the `error` of one that failed or was refused.
   */
  send(content, { attachments = [], ifBusy, agent, context = this.context } = {}) {
    const value = typeof context === "function" ? context() : context;
    if (value instanceof Promise) throw new TypeError("The context must be JSON, not a promise of it.");
    const choices = { ifBusy, agent, context: value ?? undefined, clientTools: this.#tools.offered };
    // A copy, since a message that waits for a connection must keep the context that it was written in.
    return this.#submit("user_message", content, [...attachments], JSON.parse(JSON.stringify(choices)));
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
    return this.#submit("retry", "", [], {});
  }

  /**
   * @param {Outgoing["type"]} type @param {string} content @param {File[]} attachments
   * @param {Outgoing["choices"]} choices
   */
  #submit(type, content, attachments, choices) {
    const message = { id: randomId(), content, attachments };
    /** @type {Promise<StreamEnd>} */
    const ending = new Promise((resolve, reject) => {
      const uploads = attachments.length ? null : [];
      const progress = { stage: /** @type {const} */ ("new"), sentBytes: 0, failures: 0, resolve, reject };
      const outgoing = { type, message, choices, uploads, writer: this.#writer, writtenAt: Date.now(), ...progress };
      this.#outbox.set(message.id, outgoing);
      if (this.#save(outgoing) && !uploads) this.#saved?.saveFiles(message.id, attachments);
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
    // A decision that has not left yet would be sent first, and start what the user now wants stopped.
    const hasDropped = this.#dropDecisions(({ sentBytes }) => !sentBytes);
    this.#command({ type: "stop" }, applies);
    if (hasDropped) this.#emit("change");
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
    const expiresAt = waitingCall(this.entries, id)?.expiresAt;
    this.#decisions.set(id, { decision, expiresAt, sentBytes: 0, wasSent: false });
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
  async request(path, init = {}) {
    const token = await this.#credential();
    try {
      return await this.#fetch(path, init, token);
    } catch (error) {
      if (errorFrame(error).code !== "UNAUTHORIZED" || !this.#guest?.forget(token)) throw error;
      return this.#fetch(path, init, await this.#credential());
    }
  }

  /** @param {string} path @param {RequestInit} init @param {Token} token */
  #fetch(path, init, token) {
    const headers = new Headers(init.headers);
    if (token) headers.set("Authorization", `Bearer ${token}`);
    const credentials = token ? "same-origin" : "include";
    return checkedFetch(`${this.#base}/${path.replace(/^\//, "")}`, { credentials, ...init, headers });
  }

  /**
   * Send a browser tool's result. It goes by HTTP, where a refusal is known to be about this result, and where
   * it can still be sent after the tool has left the chat or the page.
   * @param {string} sessionId @param {ToolAnswer} answer
   */
  async #postAnswer(sessionId, answer) {
    const path = `${chatPath(sessionId)}/answers`;
    const init = json("POST", answer);
    // A browser refuses `keepalive` for over 64 KB in all. There may be no time to wait for a new token.
    const keepalive = new Blob([String(init.body)]).size < 16_000;
    await this.#fetch(path, { ...init, keepalive }, this.#lastToken).catch((error) => {
      if (error.code !== "UNAUTHORIZED") throw error;
      return this.request(path, init);
    });
  }

  async #credential() {
    const given = typeof this.#token === "function" ? await this.#token() : this.#token;
    const token = given || (await this.#guest?.token());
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
    for (const unsent of [...this.#outbox.values(), ...this.#decisions.values()]) unsent.sentBytes = 0;
    const courier = this.#courier;
    this.#courier = null;
    courier?.close();
    return this.#attempt.signal;
  }

  /** @param {Status} status */
  async #dial(status) {
    const signal = this.#restart();
    this.#setStatus(status);
    try {
      const token = await this.#credential();
      if (signal.aborted) return;
      this.#signInWith(token);
      if (signal.aborted) return;
      this.#guest?.onReplaced(token, signal, () => this.#dial("reconnecting"));
      const url = new URL(`${this.#base.replace(/^http/, "ws")}/ws`);
      if (this.sessionId) url.searchParams.set("sessionId", this.sessionId);
      if (this.wantsHtml) url.searchParams.set("html", "true");
      this.#socket = new WebSocket(url, token ? [SUBPROTOCOL, token] : [SUBPROTOCOL]);
      this.#listen(this.#socket, token, signal);
      this.#watch(this.#socket, signal);
    } catch (error) {
      if (signal.aborted) return;
      const frame = errorFrame(error);
      if (frame.code === "UNAUTHORIZED") return this.#refused(frame);
      // The server could not be asked for a guest's token, but any guest in this browser is the same person.
      if (this.#guest?.isWanted) this.#signInWith(null, GUEST);
      if (signal.aborted) return;
      this.#reconnect(frame.retryAfterMs);
      this.#emit("error", frame);
    }
  }

  /**
   * Note who is signing in, so that their saved messages show even while the server cannot be reached.
   * @param {Token} token @param {string | null} user
   */
  #signInWith(token, user = this.#guest?.gave(token) ? GUEST : null) {
    this.#lastToken = token;
    const writer = this.#writer;
    if (!writer.user && !writer.token) {
      Object.assign(writer, { user, token: digest(token) });
      for (const outgoing of this.#outbox.values()) if (outgoing.writer === writer) this.#save(outgoing);
    }
    if (this.#restore(this.sessionId)) this.#emit("change");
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
      if (refusal?.code !== "UNAUTHORIZED") return this.#reconnect(refusal?.retryAfterMs);
      if (this.#hasNewGuest || !this.#guest?.forget(token)) return this.#refused(refusal);
      this.#hasNewGuest = true;
      this.#dial(this.status);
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
      if (this.status === "open") this.#sendSaved(); // Another tab may have closed, and left messages.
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
    const wanted = this.sessionId;
    this.sessionId = connected.sessionId;
    this.#isBlank = !connected.resumed;
    this.retrying = this.#hasNewGuest = false;
    this.examplePrompts = connected.examplePrompts;
    this.agent = connected.agent || DEFAULT_AGENT;
    this.agents = connected.agents ?? {};
    this.heldBy = connected.heldBy ?? null;
    this.#queued = new Set(connected.queued);
    this.#startedId = connected.startedId ?? null;
    const isBetweenTurns = latest === connected.lastTurn?.messageId && this.#queued.size > 0;
    this.#running = this.#startedId ?? (connected.busy && !isBetweenTurns ? latest : null);
    this.status = "open";
    this.#confirmUser(connected);
    this.#restore(wanted, connected.resumed);
    const lapsed = this.#dropLapsedDecisions();

    const gone = new HalError("NOT_FOUND", "The server no longer has that chat, so this is a new one.");
    for (const [id, outgoing] of this.#outbox) {
      const place = asked.indexOf(id);
      if (!connected.resumed && outgoing.isSaved && !this.#saved?.holds(id)) {
        // Each tab gets a new chat of its own, so here the server could not tell that the message is a repeat.
        this.#leave(id)?.reject(new HalError("CLOSED", "Another tab has taken the message over."));
      } else if (!connected.resumed && outgoing.stage !== "new") {
        this.#take(id)?.reject(gone);
      } else if (place >= 0 && asked.length - place > REMEMBERED_ENDINGS) {
        // The server has forgotten the id, so sending it again would start a second turn.
        this.#take(id)?.reject(new HalError("NOT_FOUND", "The message ended too long ago to say how."));
      } else if (place >= 0 || this.#queued.has(id)) {
        this.#advance(id, place >= 0 ? "shown" : "queued");
      } else {
        this.#save(outgoing);
      }
    }

    const steps = [
      ...frames.map((frame) => () => this.#emit("frame", frame)),
      ...changed.map((index) => () => this.#emit("entry", index)),
      () => this.#emit("change"),
      () => before.length && !connected.resumed && this.#emit("error", errorFrame(gone)),
      () => lapsed && this.#emit("error", lapsed),
      ...live.map((frame) => () => this.#receive(frame)),
      () => this.#flush(),
      () => this.#attendCalls(),
      () => this.#sendSaved(),
    ];
    for (const step of steps) if (!signal.aborted) step(); // A listener may have left the chat.
  }

  /**
   * Learn who is signed in, and give up what somebody else wrote.
   * @param {Connected} connected
   */
  #confirmUser({ userKey, resumed }) {
    const user = this.#guest?.gave(this.#lastToken) ? GUEST : userKey;
    if (this.#writer.user && this.#writer.user !== user) this.#writer = { user: null, token: null };
    Object.assign(this.#writer, { user, token: digest(this.#lastToken) });
    if (this.userKey && this.userKey !== userKey) this.#commands = [];
    this.userKey = userKey;
    for (const [id, outgoing] of this.#outbox) {
      const { writer, isSaved } = outgoing;
      // Only its owner can rejoin a chat.
      const isForeign = writer.user || (isSaved && writer.token && !resumed);
      if (isForeign && !isSameWriter(writer, this.#writer)) {
        this.#leave(id)?.reject(new HalError("CLOSED", "Another user signed in before the message ended."));
      } else {
        outgoing.writer = this.#writer;
      }
    }
  }

  /**
   * Drop the decisions whose calls wait no longer, or wait anew.
   * @returns {ErrorFrame | undefined} What to tell the user, if one of them was never sent.
   */
  #dropLapsedDecisions() {
    let isLate = false;
    this.#dropDecisions(({ expiresAt, wasSent }, id) => {
      const call = waitingCall(this.entries, id);
      const hasLapsed = !call || (expiresAt !== undefined && call.expiresAt !== expiresAt);
      isLate ||= hasLapsed && !wasSent;
      return hasLapsed;
    });
    const late = new HalError("INVALID_MESSAGE", "That tool call was settled, or expired, before your choice came.");
    return isLate ? errorFrame(late) : undefined;
  }

  /** @param {(unconfirmed: Unconfirmed, id: string) => boolean} matches @returns {boolean} Whether any did. */
  #dropDecisions(matches) {
    const dropped = [...this.#decisions].filter(([id, unconfirmed]) => matches(unconfirmed, id));
    for (const [id] of dropped) this.#decisions.delete(id);
    return dropped.length > 0;
  }

  #attendCalls() {
    if (this.status !== "open" || !this.sessionId) return;
    const isSender = this.#running !== null && this.#outbox.has(this.#running);
    const delay = isSender ? 0 : CLAIM_DELAY_MS[document.visibilityState];
    this.#tools.attend(this.sessionId, this.entries, delay, this.#attempt.signal);
  }

  /** @param {Frame} frame */
  #receive(frame) {
    const { signal } = this.#attempt;
    const cause = this.#cause;
    this.#cause = frame.type === "error" ? frame : undefined;
    // An error does not say which frame it refuses, so any decision that is on its way may have to be made again.
    if (frame.type === "error") this.#dropDecisions(({ sentBytes }) => sentBytes > 0);
    if (isEntryFrame(frame)) {
      this.retrying = false;
      const entry = (this.entries[frame.index] = applied(this.entries[frame.index], frame));
      if (frame.type === "entry_upsert" && entry?.role === "user") {
        this.agent = this.#outbox.get(entry.messageId)?.choices.agent || this.agent;
        this.#running = this.#startedId ?? entry.messageId;
        this.#queued.delete(entry.messageId);
        this.#advance(entry.messageId, "shown");
      }
      if (innermost(frame).type === "tool_status") this.#dropLapsedDecisions();
      this.#emit("entry", frame.index);
      if (frame.type === "tool_status") this.#attendCalls();
    } else if (frame.type === "model_retrying") {
      this.retrying = true;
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
      this.retrying &&= this.#running !== null;
      this.#queued.delete(end.messageId);
    } else if (outgoing && mayHaveTurn && end.error?.code !== "INVALID_MESSAGE") {
      // Not the turn's ending: the store failed during the write, or only a repeat was refused.
      const wait = Math.max(end.error?.retryAfterMs ?? 0, pause(outgoing.failures++));
      return after(wait, this.#attempt.signal, () => {
        outgoing.sentBytes = 0;
        this.#flush();
      });
    }
    this.#resolve(end);
  }

  /** @param {StreamEnd} end */
  #resolve(end) {
    const outgoing = this.#outbox.get(end.messageId);
    if (!outgoing || !this.#isCourier || end.status !== "rejected") return this.#take(end.messageId)?.resolve(end);
    // Nobody sees a courier's chat, so the message stays saved until the user opens that, or any new one.
    this.#isBlank = !this.entries.length;
    this.#save(outgoing);
    this.#leave(end.messageId);
  }

  // What goes out

  /** Send what this socket has not carried yet, each kind in the order in which it was asked for. @returns {void} */
  #flush() {
    if (this.status !== "open") return;
    // Decisions go first, since a message withdraws the calls that still wait.
    for (const [toolCallId, unconfirmed] of this.#decisions) {
      const { decision, sentBytes } = unconfirmed;
      if (sentBytes) continue;
      unconfirmed.sentBytes = this.#write({ type: decision.verdict ? "decision" : "answer", toolCallId, ...decision });
      unconfirmed.wasSent = true;
      this.#largestCommand = Math.max(this.#largestCommand, unconfirmed.sentBytes);
    }
    for (const outgoing of this.#outbox.values()) {
      const { type, message, choices, uploads, sentBytes, fault, stage } = outgoing;
      if (fault && stage === "new") {
        this.#refuse(outgoing, errorFrame(fault));
        return this.#flush(); // A listener may have left the chat.
      }
      if (!uploads) break;
      if (sentBytes) continue;
      if (this.#isBlank) {
        this.#isBlank = false;
        for (const each of this.#outbox.values()) this.#save(each);
      }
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
    if (!outgoing) return;
    Object.assign(outgoing, { stage, uploads: [] });
    if (stage === "queued") {
      this.#save(outgoing); // The server does not repeat a queued message's text after a reload.
    } else {
      outgoing.isSaved = false;
      this.#saved?.remove(id);
    }
  }

  /**
   * If any frame was too large, the largest was.
   * @param {number} code
   */
  #dropOversized(code) {
    this.#dropDecisions(({ sentBytes }) => sentBytes > (code === 1009 ? 0 : LARGE_BYTES));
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
    this.#resolve({ type: "stream_end", status: "rejected", messageId: message.id, error });
    this.#emit("error", error);
    this.#emit("change");
  }

  #abandon() {
    const error = new HalError("CLOSED", "The chat was left before the message ended.");
    for (const id of this.#outbox.keys()) this.#leave(id)?.reject(error);
    this.#commands = [];
    this.#decisions.clear();
  }

  /** Take a message out of the outbox and out of storage. @param {string} id */
  #take(id) {
    if (this.#outbox.has(id)) this.#saved?.remove(id);
    return this.#leave(id);
  }

  /** Take a message out of the outbox. If it is saved, a client may take it up again. @param {string} id */
  #leave(id) {
    const outgoing = this.#outbox.get(id);
    this.#outbox.delete(id);
    this.#saved?.release(id);
    return outgoing;
  }

  // Messages that outlast the page

  /** @param {Outgoing} outgoing @returns {boolean} Whether it is in storage now. */
  #save(outgoing) {
    const { type, message, choices, writer, writtenAt, stage, isSaved } = outgoing;
    if (!this.#saved || type === "retry" || stage === "shown") return false;
    const { id, content, attachments } = message;
    // A restored message has no files until they are loaded.
    const fileCount = (isSaved && this.#saved.read(id)?.fileCount) || attachments.length;
    const sessionId = this.#isBlank ? null : this.sessionId;
    const saved = { id, content, fileCount, choices, writer, writtenAt, stage, sessionId };
    return (outgoing.isSaved = this.#saved.hold(saved) || Boolean(isSaved));
  }

  /**
   * Put this user's saved messages for this chat in the outbox, unless another tab holds them.
   * @param {string | null} sessionId The chat that was asked for.
   * @param {boolean} [isOwner] The server has let this user rejoin it, so whatever was written in it is theirs.
   * @returns {boolean} Whether there were any.
   */
  #restore(sessionId, isOwner = false) {
    const found = (this.#saved?.unheld() ?? []).filter((saved) => {
      const isHere = saved.sessionId ? saved.sessionId === sessionId : this.#isBlank;
      const isOwn = isSameWriter(saved.writer, this.#writer) || (isOwner && !saved.writer.user);
      const isKnown = saved.stage === "new" || this.status === "open";
      return isHere && isOwn && isKnown && !this.#outbox.has(saved.id);
    });
    for (const saved of found) {
      if (saved.stage === "new" || this.#queued.has(saved.id)) this.#takeOver(saved);
      else this.#saved?.remove(saved.id); // It has left the server's queue since.
    }
    const outbox = [...this.#outbox].sort(([, a], [, b]) => a.writtenAt - b.writtenAt);
    if (found.length) this.#outbox = new Map(outbox);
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
      writer: writer.user ? writer : this.#writer,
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
    this.#outbox.set(id, outgoing);
    this.#saved?.hold(saved);
    // Two tabs may take a message over at once. After a moment both read the same last write, and one gives way.
    await new Promise((resolve) => setTimeout(resolve, STORAGE_LAG_MS));
    const attachments = (fileCount && (await this.#saved?.files(id))) || [];
    if (this.#outbox.get(id) !== outgoing) return;
    outgoing.message = { id, content, attachments };
    if (outgoing.stage === "new" && !this.#saved?.holds(id)) {
      this.#leave(id);
    } else if (attachments.length < fileCount) {
      outgoing.fault = new HalError("INVALID_MESSAGE", "The browser did not keep the message's files.");
    } else if (Date.now() - writtenAt > SAVED_SEND_MS) {
      outgoing.fault = new HalError("TIMEOUT", "The message is over a day old, so it was not sent.");
    } else if (outgoing.stage === "new") {
      await this.#readFiles(outgoing);
    }
    this.#flush();
    this.#emit("change");
  }

  /** Send this user's saved messages: the open chat's here, and each other chat's through a courier. */
  #sendSaved() {
    if (!this.#saved || this.#courier || this.#isCourier) return;
    const { signal } = this.#attempt;
    if (this.#restore(this.sessionId)) this.#emit("change");
    const due = this.#saved
      .unheld()
      .filter(({ id, stage }) => stage === "new" && !this.#couriered.has(id) && !this.#outbox.has(id))
      .filter(({ writer }) => isSameWriter(writer, this.#writer));
    if (!due[0] || signal.aborted) return;
    const { sessionId } = due[0];
    const courier = new HalClient({ url: this.#base, token: this.#lastToken, sessionId, storage: true });
    courier.#isCourier = true;
    courier.#guest = this.#guest;
    courier.#writer = { ...this.#writer };
    courier.addEventListener("change", () => {
      const { status, pending } = courier;
      const isWorking = status === "connecting" || (status === "open" && pending.some(({ queued }) => !queued));
      if (isWorking || this.#courier !== courier) return;
      this.#courier = null;
      courier.close();
      if (status !== "open") return; // The next heartbeat tries again.
      const tried = due.filter((saved) => saved.sessionId === sessionId);
      for (const { id } of tried) this.#couriered.add(id);
      const isDelivered = tried.some(({ id }) => this.#saved?.read(id)?.stage !== "new");
      if (isDelivered) this.#emit("delivered", /** @type {string} */ (courier.sessionId));
      if (!signal.aborted) this.#sendSaved();
    });
    this.#courier = courier;
    courier.#dial("connecting");
  }

  /** @param {Status} status */
  #setStatus(status) {
    this.status = status;
    this.#emit("change");
  }

  /** @template {keyof EventDetails} Type @param {Type} type @param {EventDetails[Type]} [detail] */
  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

/**
 * @typedef {{toolCallId: string, content: unknown, isError?: true}} ToolAnswer
 * @typedef {object} Run A call that this tab has claimed.
 * @property {string} sessionId
 * @property {AbortController} ended
 * @property {AbortSignal} [claimedOn] The connection on which the claim was made.
 * @property {boolean} [hasStarted]
 * @property {ToolAnswer} [answer]
 * @property {AbortSignal} [answeredOn] The connection during which the answer was last sent.
 */

/** The tools that a page runs. The server grants each call to the first tab that claims it. */
class BrowserTools {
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
   * @param {string} sessionId @param {(Entry | null)[]} entries @param {number} claimDelay
   * @param {AbortSignal} connection
   */
  attend(sessionId, entries, claimDelay, connection) {
    this.#connection = connection;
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

/** A guest's token, which the tabs of a browser share through `localStorage`. */
class GuestToken {
  /** Whether the last attempt to get a token has not given one. */
  isWanted = false;
  #url;
  #key;
  /** @type {string | null} The latest token, for a browser that forbids storage. */
  #latest = null;
  /** @type {Set<Token>} */
  #given = new Set();
  /** @type {Promise<string> | null} */
  #asking = null;

  /** @param {string} base @param {string | undefined} tenant */
  constructor(base, tenant) {
    this.#url = `${base}/guest${tenant ? `?${new URLSearchParams({ tenant })}` : ""}`;
    this.#key = `hal-guest:${this.#url}`;
  }

  async token() {
    const token =
      stored(this.#key) ?? this.#latest ?? (await (this.#asking ??= this.#ask().finally(() => (this.#asking = null))));
    this.isWanted = false;
    this.#given.add((this.#latest = token));
    return token;
  }

  /** @param {Token} token */
  gave(token) {
    return this.#given.has(token);
  }

  /** Drop a token that the server has refused. @param {Token} token @returns {boolean} Whether it was a guest's. */
  forget(token) {
    if (this.#latest === token) this.#latest = null;
    if (this.gave(token) && stored(this.#key) === token) store(this.#key, null);
    return this.gave(token);
  }

  /** @param {Token} token @param {AbortSignal} signal @param {() => void} action Runs if another tab replaces it. */
  onReplaced(token, signal, action) {
    const check = () => (stored(this.#key) ?? token) !== token && action();
    if (this.gave(token)) addEventListener("storage", check, { signal });
  }

  /** @returns {Promise<string>} */
  async #ask() {
    this.isWanted = true;
    const response = await checkedFetch(this.#url, { method: "POST" }).catch((error) => {
      if (!["NOT_FOUND", "FORBIDDEN"].includes(error.code)) throw error;
      const cause = error.code === "NOT_FOUND" ? "Set auth.guests." : error.message;
      throw new HalError("UNAUTHORIZED", `The server does not admit this guest. ${cause}`);
    });
    const { token } = await response.json();
    const first = stored(this.#key); // Another tab may have asked at the same time.
    if (!first) store(this.#key, token);
    return first ?? token;
  }
}

/**
 * Unsent messages in `localStorage`, with their files in IndexedDB. A client holds a lease on those that it is
 * sending, so that another tab takes them over only when that client is gone.
 */
class SavedMessages {
  #prefix;
  #tab = randomId();
  /** @type {Set<string>} */
  #held = new Set();
  /** @type {AbortController | null} Aborting it ends the renewal of leases. */
  #renewal = null;

  /** @param {string} base */
  constructor(base) {
    this.#prefix = `hal-unsent:${base}:`;
  }

  /** @param {string} id @returns {SavedMessage | null} */
  read(id) {
    try {
      const saved = JSON.parse(stored(this.#prefix + id) ?? "null");
      return saved?.id === id && saved.writer ? saved : null;
    } catch {
      return null;
    }
  }

  /** The messages that no client holds, oldest first. Those that are past keeping are removed. */
  unheld() {
    const all = this.#all();
    const isKept = (/** @type {SavedMessage} */ { writtenAt }) => Date.now() - writtenAt < SAVED_KEEP_MS;
    for (const saved of all) if (!isKept(saved)) this.remove(saved.id);
    return all
      .filter((saved) => isKept(saved) && (saved.heldUntil ?? 0) < Date.now())
      .sort((a, b) => a.writtenAt - b.writtenAt);
  }

  /** Save a message under this client's lease. @param {SavedMessage} saved @returns {boolean} Whether it fitted. */
  hold(saved) {
    if (!this.#write({ ...saved, tab: this.#tab, heldUntil: Date.now() + LEASE_MS })) return false;
    this.#held.add(saved.id);
    if (this.#renewal) return true;
    const { signal } = (this.#renewal = new AbortController());
    const timer = setInterval(() => this.#lease(this.#held, Date.now() + LEASE_MS), HEARTBEAT_MS);
    signal.addEventListener("abort", () => clearInterval(timer));
    addEventListener("pagehide", () => this.#lease(this.#held, 0), { signal });
    return true;
  }

  /** @param {string} id */
  holds(id) {
    return this.read(id)?.tab === this.#tab;
  }

  /** @param {string} id */
  release(id) {
    if (this.#held.delete(id)) this.#lease([id], 0);
    if (this.#held.size) return;
    this.#renewal?.abort();
    this.#renewal = null;
  }

  /** @param {string} id */
  remove(id) {
    if (this.read(id)?.fileCount) withFiles((files) => files.delete(id));
    store(this.#prefix + id, null);
    this.release(id);
  }

  /** @param {string} sessionId */
  removeChat(sessionId) {
    for (const saved of this.#all()) if (saved.sessionId === sessionId) this.remove(saved.id);
  }

  /** @param {string} id @param {File[]} attachments */
  saveFiles(id, attachments) {
    withFiles((files) => files.put(attachments, id));
  }

  /** @param {string} id @returns {Promise<File[] | undefined>} */
  files(id) {
    return withFiles((files) => files.get(id));
  }

  #all() {
    const keys = Object.keys(browserStorage() ?? {}).filter((key) => key.startsWith(this.#prefix));
    return keys.flatMap((key) => this.read(key.slice(this.#prefix.length)) ?? []);
  }

  /** @param {Iterable<string>} ids @param {number} heldUntil */
  #lease(ids, heldUntil) {
    for (const id of ids) {
      const saved = this.read(id);
      if (saved?.tab === this.#tab) this.#write({ ...saved, heldUntil });
    }
  }

  /** @param {SavedMessage} saved */
  #write(saved) {
    return store(this.#prefix + saved.id, JSON.stringify(saved));
  }
}

/** A browser may forbid storage. */
function browserStorage() {
  try {
    return localStorage;
  } catch {
    return null;
  }
}

/** @param {string} key */
function stored(key) {
  return browserStorage()?.getItem(key) ?? null;
}

/** @param {string} key @param {string | null} value @returns {boolean} False if storage is forbidden or full. */
function store(key, value) {
  try {
    if (value === null) localStorage.removeItem(key);
    else localStorage.setItem(key, value);
    return true;
  } catch {
    return false;
  }
}

/**
 * Make one request of the IndexedDB store of saved messages' files. A failure gives undefined.
 * @template Result @param {(files: IDBObjectStore) => IDBRequest<Result>} ask
 * @returns {Promise<Result | undefined>}
 */
async function withFiles(ask) {
  /** @template Value @param {IDBRequest<Value>} request @returns {Promise<Value>} */
  const resultOf = (request) =>
    new Promise((resolve, reject) => Object.assign(request, { onsuccess: () => resolve(request.result), onerror: reject }));
  try {
    const opening = indexedDB.open("hal-unsent");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    const database = await resultOf(opening);
    const request = ask(database.transaction("files", "readwrite").objectStore("files"));
    database.close(); // It waits for the transaction.
    return await resultOf(request);
  } catch {
    return undefined;
  }
}

/** @param {Writer} a @param {Writer} b */
function isSameWriter(a, b) {
  return a.user && b.user ? a.user === b.user : a.token !== null && a.token === b.token;
}

/**
 * The 32-bit FNV-1a hash of a token, which is too short to give the token away. Pages on plain http have no
 * `crypto.subtle`.
 * @param {Token} token
 */
function digest(token) {
  if (!token) return null;
  return String([...token].reduce((hash, char) => Math.imul(hash ^ char.charCodeAt(0), 0x1000193), 0x811c9dc5));
}

/** @param {string} toolCallId @param {string} message @returns {ToolAnswer} */
function failure(toolCallId, message) {
  const content = [...message].slice(0, LONGEST_ERROR_CHARS).join("");
  return { toolCallId, content: content || "The tool failed.", isError: true };
}

/**
 * The call with this id, at any depth, if it waits for a decision or an answer.
 * @param {(Entry | null)[]} entries @param {string} id @returns {ToolEntry | undefined}
 */
function waitingCall(entries, id) {
  for (const entry of entries) {
    if (entry?.role !== "tool") continue;
    const isWaiting = ["awaiting_approval", "awaiting_answer", "awaiting_client"].includes(entry.status);
    const call = entry.toolCallId === id && isWaiting ? entry : waitingCall(entry.entries ?? [], id);
    if (call) return call;
  }
}

/** `fetch`, with any failure as a `HalError`. @param {string} url @param {RequestInit} init */
async function checkedFetch(url, init) {
  const response = await fetch(url, init).catch((error) => {
    throw init.signal?.aborted ? error : new HalError("SERVICE_UNAVAILABLE", "The server cannot be reached.");
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // A proxy's error page is not JSON.
  throw new HalError(
    body?.code ?? { 401: "UNAUTHORIZED", 413: "TOO_LARGE" }[response.status] ?? "SERVER_ERROR",
    body?.error ?? `The server answered with status ${response.status}.`,
    Number(response.headers.get("Retry-After")) * 1000 || undefined,
  );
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
