/** What staff see between a chat's entries: each turn's explanation, ratings, handoffs and takeovers. */

/** @import { Entry } from "../hal-client.js" */
/** @import { Child } from "./elements.js" */
/** @import { Chat, Note } from "./types.js" */
/** @import { Turn } from "./why.js" */
import { create, icon, isolated, Kept } from "./elements.js";
import { when } from "./format.js";
import { whyPanel } from "./why.js";

/** @typedef {{index: number, at: string, element: HTMLElement}} Placed It goes after the entry at `index`. */

export class Timeline {
  /** @type {Kept<ReturnType<typeof whyPanel>>} */
  #panels = new Kept();
  /** @type {Kept<HTMLElement>} */
  #events = new Kept();

  /** @param {Chat} chat @param {(Entry | null)[]} entries @returns {Map<number, HTMLElement[]>} */
  place(chat, entries) {
    this.#panels.begin();
    this.#events.begin();
    const ends = lastEntryOfEachTurn(chat, entries);
    /** The last entry at or before a time. @param {string} at */
    const before = (at) => Math.max(0, entries.findLastIndex((entry) => entry && entry.timestamp <= at));
    /** @type {Placed[]} */
    const placed = [];

    for (const { index, at, data } of latestRatings(chat.notes)) {
      const words = [`Rated ${data.rating}`, quoted(data.comment)];
      placed.push({ index, at: "", element: this.#event(`rating ${data.rating}`, `thumb-${data.rating}`, at, words) });
    }
    for (const turn of turnsOf(chat, entries).filter(isWorthExplaining)) {
      const { turnId, at } = turn.start;
      const index = ends.get(turnId) ?? before(at);
      const panel = this.#panels.get(turnId, whyPanel);
      panel.update(turn);
      placed.push({ index, at, element: panel.element });
      for (const note of turn.notes.filter(({ plugin, name }) => plugin === "staff" && name === "handoff")) {
        const words = ["The assistant asked for a human", quoted(note.data.reason)];
        placed.push({ index, at: note.at, element: this.#event("asked", "person", note.at, words) });
      }
    }
    for (const { action, at, by } of chat.staffActions) {
      if (action !== "take" && action !== "release") continue;
      const words = by ? [isolated(by.id), action === "take" ? " took over" : " handed back"] : ["The hold ran out"];
      placed.push({ index: before(at), at, element: this.#event(`divider ${action}`, "chat", at, words) });
    }
    for (const { at, data } of resolutions(chat.notes)) {
      const words = [isolated(data.by.id), " marked this as resolved"];
      placed.push({ index: before(at), at, element: this.#event("divider resolved", "check", at, words) });
    }

    /** @type {Map<number, HTMLElement[]>} */
    const extras = new Map();
    for (const { index, element } of placed.sort((a, b) => a.at.localeCompare(b.at))) {
      extras.set(index, [...(extras.get(index) ?? []), element]);
    }
    return extras;
  }

  /** @param {string} kind @param {string} iconName @param {string} at @param {Child[]} words */
  #event(kind, iconName, at, words) {
    return this.#events.get(`${kind} ${at}`, () =>
      create("p", `event ${kind}`, icon(iconName), create("span", "", ...words), create("time", { dateTime: at }, when(at))),
    );
  }
}

/** Whether a failure or a bad rating keeps the chat in the inbox. @param {Chat} chat */
export function isUnresolved({ parentId, turns, endings, notes }) {
  const resolvedAt = resolutions(notes).at(-1)?.at ?? "";
  const failures = endings.filter(({ turnId, status }) => turnId === turns.at(-1)?.turnId && status === "failed");
  const complaints = latestRatings(notes).filter(({ data }) => data.rating === "down");
  return !parentId && [...failures, ...complaints].some(({ at }) => at > resolvedAt);
}

/** @param {Note[]} notes */
function resolutions(notes) {
  return notes.filter(({ plugin, name }) => plugin === "staff" && name === "resolved");
}

/** @param {string} text */
function quoted(text) {
  return text && create("q", { dir: "auto" }, text);
}

/** @param {Note[]} notes */
function latestRatings(notes) {
  const ratings = notes.filter(({ plugin, name }) => plugin === "staff" && name === "feedback");
  return [...new Map(ratings.map((note) => [note.index, note])).values()].filter(({ data }) => data.rating);
}

/** A message that was only stored, while a person held the chat, has nothing to explain. @param {Turn} turn */
function isWorthExplaining({ start, modelCalls, toolCalls, ending }) {
  return modelCalls.length || toolCalls.length || start.context !== null || (ending && ending.status !== "done");
}

/** @param {Chat} chat @param {(Entry | null)[]} entries @returns {Turn[]} */
function turnsOf(chat, entries) {
  const [messages, modelCalls] = [groupBy(chat.messages, "turnId"), groupBy(chat.modelCalls, "turnId")];
  const [toolCalls, notes] = [groupBy(chat.toolCalls, "turnId"), groupBy(chat.notes, "turnId")];
  const [verdicts, decisions] = [groupBy(chat.verdicts, "toolCallId"), groupBy(chat.decisions, "toolCallId")];
  const endings = groupBy(chat.endings, "turnId");
  const children = new Map(entries.flatMap((entry) => (entry?.role === "tool" ? [[entry.toolCallId, entry.child]] : [])));
  return chat.turns.map((start) => ({
    start,
    messages: messages(start.turnId),
    modelCalls: modelCalls(start.turnId),
    toolCalls: toolCalls(start.turnId).map((call) => ({
      ...call,
      verdicts: verdicts(call.id),
      decisions: decisions(call.id),
      childId: children.get(call.id)?.sessionId,
    })),
    notes: notes(start.turnId),
    ending: endings(start.turnId).at(0),
  }));
}

/** @template T @param {T[]} items @param {keyof T} field @returns {(value: string) => T[]} Those with a value there. */
function groupBy(items, field) {
  /** @type {Map<unknown, T[]>} */
  const groups = new Map();
  for (const item of items) groups.set(item[field], [...(groups.get(item[field]) ?? []), item]);
  return (value) => groups.get(value) ?? [];
}

/**
 * A model's text has the time at which its call began. Any other text but a post belongs to the turn before it.
 * @param {Chat} chat @param {(Entry | null)[]} entries
 */
function lastEntryOfEachTurn({ messages, toolCalls, modelCalls }, entries) {
  const byId = new Map([...messages, ...toolCalls].map(({ id, turnId }) => [id, turnId]));
  const byTime = new Map(modelCalls.map(({ at, turnId }) => [at, turnId]));
  /** @type {Map<string | undefined, number>} */
  const ends = new Map();
  let turnId;
  for (const [index, entry] of entries.entries()) {
    if (!entry) continue;
    if (entry.role === "user") turnId = byId.get(entry.messageId);
    else if (entry.role === "tool") turnId = byId.get(entry.toolCallId);
    else if (entry.author || entry.isStreaming) turnId = undefined;
    else turnId = byTime.get(entry.timestamp) ?? turnId;
    ends.set(turnId, index);
  }
  return ends;
}
