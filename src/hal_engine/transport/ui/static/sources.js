/** The documents that a turn drew on, under its answer. */

/** @import { Entry } from "./hal-client.js" */
import { clone, find, setText } from "./dom.js";

/**
 * For each finished answer that ends a turn, by its index: the `sources` note of the turn's user entry.
 * @param {(Entry | null)[]} entries
 */
export function sourcesByAnswer(entries) {
  /** @type {Map<number, unknown>} */
  const notes = new Map();
  /** @type {unknown} */
  let note;
  let answer = -1;
  entries.forEach((entry, index) => {
    if (entry?.role === "user") {
      [note, answer] = [entry.notes?.sources, -1];
    } else if (note && entry?.role === "assistant" && /\S/.test(entry.content)) {
      notes.delete(answer);
      answer = index;
      if (!entry.isStreaming) notes.set(index, note);
    }
  });
  return notes;
}

/** @type {WeakMap<HTMLElement, unknown>} */
const drawn = new WeakMap();

/** Any plugin may write this note, so nothing is assumed of it. @param {HTMLElement} answer @param {unknown} note */
export function showSources(answer, note) {
  if (drawn.get(answer) === note) return;
  drawn.set(answer, note);
  const listed = Object(note).sources;
  const sources = Array.isArray(listed) ? listed.filter((each) => typeof each?.source === "string") : [];
  const element = find(answer, ":scope > .sources");
  element.hidden = !sources.length;
  setText(find(element, "summary"), sources.length === 1 ? "1 source" : `${sources.length} sources`);
  find(element, "ul").replaceChildren(
    ...sources.map(({ source, heading }) => clone("source", { ".name": source, ".heading": heading ?? "" })),
  );
}
