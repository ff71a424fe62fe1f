/** The JSON of the staff routes. This module holds only types, and no browser loads it. */

/** @import { Entry, ToolState } from "../hal-client.js" */

/**
 * @typedef {{id: string, tenant: string | null}} Person
 * @typedef {Person & {name: string, scopes: string[], agents: string[], hasDocuments: boolean,
 *   holdSeconds: number}} Me
 * @typedef {"needs_human" | "with_staff" | "failed" | "rated_down"} ChatStatus
 * @typedef {Record<ChatStatus | "approvals", number>} Counts
 * @typedef {{sessionId: string, title: string, preview: string, updatedAt: string, user: Person, agent: string,
 *   statuses: string[], heldBy?: string | null, handoffReason?: string | null, failure?: string | null,
 *   comment?: string | null, snippet?: string | null}} ChatSummary
 * @typedef {{sessionId: string, toolCallId: string, toolName: string, toolInput: Record<string, unknown>,
 *   user: Person, approver: string, reason: string, requestedAt: string, expiresAt: string, chatId?: string,
 *   title?: string}} Approval
 * @typedef {{name: string, size: number, addedAt: string}} StoredDocument
 * @typedef {{source: string, heading: string, text: string}} Passage
 * @typedef {{up: number, down: number, inputTokens: number, outputTokens: number, cost: number,
 *   unpricedTokens: number}} Totals
 * @typedef {Totals & {day: string, turns: number, failures: number,
 *   firstTokenMs: {p50: number, p95: number} | null}} Day
 * @typedef {Totals & {provider: string, model: string, promptVersion: string, calls: number}} ModelTotals
 */

/**
 * @typedef {{inputTokens: number, outputTokens: number, cachedTokens: number, estimated: boolean, cost?: number}} Usage
 * @typedef {{turnId: string, at: string, cause: "message" | "retry" | "notice", notice: string | null,
 *   context: unknown}} TurnStart
 * @typedef {{id: string, turnId: string, rewritten?: string}} Message
 * @typedef {{turnId: string, at: string, seconds: number, secondsToFirstChunk: number | null, reason: string,
 *   hidden: boolean, usage: Usage, provider: string, model: string, promptVersion: string}} ModelCall
 * @typedef {{id: string, turnId: string, at: string, name: string, arguments: Record<string, unknown>,
 *   status: ToolState["status"], result: string | null, seconds: number | null}} ToolCall
 * @typedef {{toolCallId: string, at: string, verdict: string, reason: string}} Ruling
 * @typedef {Ruling & {by: string}} PolicyVerdict
 * @typedef {Ruling & {author?: string}} Decision Without an `author`, the customer's own.
 * @typedef {{turnId: string | null, at: string, index: number, plugin: string, name: string,
 *   data: Record<string, any>}} Note
 * @typedef {{action: "read" | "take" | "release" | "write" | "allow" | "deny", at: string,
 *   by: Person | null}} StaffAction
 * @typedef {{turnId: string, at: string, seconds: number | null, status: string, usage: Usage,
 *   failure: {code: string, message: string} | null}} Ending
 * @typedef {{by: Person, author: string, expiresAt: string}} Hold
 * @typedef {{turns: TurnStart[], messages: Message[], modelCalls: ModelCall[], toolCalls: ToolCall[],
 *   verdicts: PolicyVerdict[], decisions: Decision[], notes: Note[], staffActions: StaffAction[],
 *   endings: Ending[]}} Trace
 * @typedef {Trace & {sessionId: string, user: Person, title: string, agent: string, parentId: string | null,
 *   createdAt: string, hold: Hold | null, approvals: Approval[], entries: (Entry | null)[],
 *   nextPosition: number | null}} Chat
 */

export {};
