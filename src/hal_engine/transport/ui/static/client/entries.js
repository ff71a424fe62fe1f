/** Applies frames to a chat's entries. An entry that changes is replaced, never mutated. */

/** @import { Entry, EntryFrame, Frame, ToolEntry } from "./types.js" */

const ENTRY_FRAMES = ["entry_upsert", "entry_skip", "entry_delta", "entry_commit", "entry_note", "tool_status"];

/**
 * Bring a list of entries up to date with a frame, as from an event stream. Other frames change nothing.
 * @param {(Entry | null)[]} entries @param {Frame} frame
 */
export function applyFrame(entries, frame) {
  if (isEntryFrame(frame)) entries[frame.index] = applied(entries[frame.index], frame);
}

/** @param {Frame} frame @returns {frame is EntryFrame} */
export function isEntryFrame(frame) {
  return ENTRY_FRAMES.includes(innermost(frame).type);
}

/** A child's own frame, without the `child` frames around it. @param {Frame} frame @returns {Frame} */
export function innermost(frame) {
  return frame.type === "child" ? innermost(frame.frame) : frame;
}

/**
 * The call with this id, at any depth, if it waits for a decision or an answer.
 * @param {(Entry | null)[]} entries @param {string} id @returns {ToolEntry | undefined}
 */
export function waitingCall(entries, id) {
  for (const entry of entries) {
    if (entry?.role !== "tool") continue;
    const isWaiting = ["awaiting_approval", "awaiting_answer", "awaiting_client"].includes(entry.status);
    const call = entry.toolCallId === id && isWaiting ? entry : waitingCall(entry.entries ?? [], id);
    if (call) return call;
  }
}

/**
 * The entries that a rejoin's frames describe. Each that has not changed is the object that it was before.
 * @param {Frame[]} frames @param {(Entry | null)[]} before
 */
export function rejoined(frames, before) {
  /** @type {(Entry | null)[]} */
  const entries = [];
  for (const frame of frames) applyFrame(entries, frame);
  return Array.from(entries, (entry = null, index) =>
    entry && fingerprint(entry) === fingerprint(before[index]) ? (before[index] ?? null) : entry,
  );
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
