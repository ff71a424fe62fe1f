/** The shapes of what the server sends, as docs/clients/protocol.md describes them. This module has no code. */

// Entries

/** @typedef {UserEntry | TextEntry | ToolEntry} Entry */

/**
 * @typedef {object} UserEntry
 * @property {"user"} role
 * @property {string} timestamp
 * @property {string} content
 * @property {string} messageId
 * @property {string} [schedule] The schedule that sent the message, if the user did not.
 * @property {Attachment[]} [attachments]
 * @property {Record<string, Record<string, unknown>>} [notes] What plugins show with the turn, such as its sources.
 */

/**
 * @typedef {object} TextEntry
 * @property {"assistant" | "thinking"} role
 * @property {string} timestamp
 * @property {string} content
 * @property {boolean} isStreaming
 * @property {boolean} [truncated]
 * @property {string} [author] Who wrote it, if the model did not.
 */

/**
 * @typedef {{role: "tool", timestamp: string, toolName: string, toolInput: Record<string, unknown>,
 *   entries?: (Entry | null)[]} & ToolState} ToolEntry A tool call. A delegation has the child's `entries`.
 */

/**
 * @typedef {object} ToolState What the latest `tool_status` says about a call.
 * @property {string} toolCallId
 * @property {ToolStatus} status
 * @property {string} [progress]
 * @property {string} [reason] Why an approval is needed, if that is because the call may already have run.
 * @property {string} [question]
 * @property {string[]} [options]
 * @property {boolean} [multiple]
 * @property {string} [expiresAt] When the call stops waiting.
 * @property {Review} [review]
 * @property {Child} [child]
 * @property {string} [tab] The client that has claimed a browser tool's call.
 * @property {{question?: string, answer?: string[], reason?: string, error?: string}} [outcome] What the user
 *   answered, why they denied the call, or why a child failed.
 * @property {Attachment[]} [files]
 * @property {unknown} [data] The tool's JSON for the client, from which to draw a card.
 */

/**
 * @typedef {"running" | "awaiting_approval" | "awaiting_answer" | "awaiting_staff" | "awaiting_client" |
 *   "done" | "failed" | "denied" | "interrupted"} ToolStatus
 * @typedef {{expiresAt?: string, verdict?: "allow" | "deny" | "expired" | "withdrawn", author?: string,
 *   reason?: string}} Review
 * @typedef {{sessionId: string, turnId: string, agent: string}} Child
 * @typedef {{id: string, name: string, mediaType: string, size: number}} Attachment
 */

// Frames

/**
 * @typedef {EntryFrame | Connected | StreamEnd | ErrorFrame |
 *   {type: "message_queued", messageId: string} |
 *   {type: "turn_resumed", messageId: string, turnId: string} |
 *   {type: "model_retrying"} |
 *   {type: "chat_held", heldBy: string | null} |
 *   {type: "chat_titled", title: string} |
 *   {type: "earlier_loaded", firstIndex: number} |
 *   {type: "conversation_list", conversations: Conversation[]} |
 *   {type: "pong", timestamp: number | string}} Frame
 */

/**
 * @typedef {{type: "entry_upsert", index: number, entry: Entry} |
 *   {type: "entry_skip", index: number} |
 *   {type: "entry_delta", index: number, delta: string} |
 *   {type: "entry_commit", index: number} |
 *   {type: "entry_note", index: number, name: string, data: Record<string, unknown>} |
 *   {type: "child", index: number, agent: string, turnId: string, frame: Frame} |
 *   {type: "tool_status", index: number, toolInput?: Record<string, unknown>} & ToolState} EntryFrame
 */

/**
 * @typedef {{type: "connected", sessionId: string, userKey: string, message: string, examplePrompts: string[],
 *   resumed: boolean, busy: boolean, queued: string[], entryCount?: number, lastTurn?: Omit<StreamEnd, "type">,
 *   firstIndex?: number, resumeFailure?: "expired" | "unknown",
 *   startedId?: string, heldBy?: string, agent?: string, agents?: Record<string, string>}} Connected
 * @typedef {{type: "stream_end", status: "done" | "stopped" | "failed" | "rejected", messageId: string,
 *   turnId?: string, usage?: Usage, error?: ErrorFrame}} StreamEnd
 * @typedef {{type: "error", code: string, message: string, retryAfterMs?: number}} ErrorFrame
 * @typedef {{inputTokens: number, outputTokens: number, cachedTokens: number, cacheWriteTokens: number,
 *   reasoningTokens: number, estimated: boolean, cost?: number}} Usage
 */

// Chats and ratings

/**
 * @typedef {{sessionId: string, title: string, preview: string, entryCount: number, createdAt: string,
 *   updatedAt: string, family: string, waiting?: boolean}} Conversation
 * @typedef {"up" | "down"} Rating
 * @typedef {{index: number, rating: Rating | null, comment?: string}} Feedback
 */

export {};
