/** One Markdown text as it grows: finished blocks that stay, then a tail that is replaced. */

import { clone, copyOnClick, find } from "./dom.js";

/** @typedef {{finished: string, consumed: number, tail: string, reopen: string}} Rendered */

export const MAX_CHARS = 200_000;

/** How far a text has been rendered. */
class Progress {
  /** The length of the text in finished blocks. */
  consumed = 0;
  /** The length of the text in those and the tail. */
  shown = 0;
  /** If the last finished block is code that goes on: the line that opened it. */
  reopen = "";
  hasSplitCode = false;
  /** @type {ChildNode[]} */
  tail = [];
}

export class Prose {
  #text = "";
  #isStreaming = true;
  #progress = new Progress();
  #plain = Object.assign(document.createElement("p"), { className: "plain" });

  /** @param {HTMLElement} element */
  constructor(element) {
    this.element = element;
  }

  /** @param {string} text @param {boolean} isStreaming */
  set(text, isStreaming) {
    if (!text.startsWith(this.#text) || (!this.#isStreaming && text !== this.#text)) this.#clear();
    this.#text = text;
    this.#isStreaming = isStreaming;
    if (this.#plain.isConnected) this.showPlain();
  }

  /** Shows what has not been rendered as plain text, until it is. */
  showPlain() {
    this.#plain.textContent = this.#text.slice(this.#progress.shown);
    this.element.append(this.#plain);
  }

  /** What to ask the server, and how to use its answer. Null if the text is too long for it. */
  job() {
    const [progress, length] = [this.#progress, this.#text.length];
    // Code that was coloured in parts may have been cut inside a string, so in the end it is done once more.
    const isRedone = !this.#isStreaming && progress.hasSplitCode && length <= MAX_CHARS;
    const text = isRedone ? this.#text : progress.reopen + this.#text.slice(progress.consumed);
    if (text.length > MAX_CHARS) {
      this.showPlain();
      return null;
    }
    /** @param {Rendered} rendered */
    const apply = (rendered) => {
      if (progress !== this.#progress) return;
      if (isRedone) this.#clear();
      this.#apply(rendered);
      this.#progress.shown = length;
    };
    return { source: { text, streaming: this.#isStreaming }, apply };
  }

  /** @param {Rendered} rendered */
  #apply({ finished, consumed, tail, reopen }) {
    const progress = this.#progress;
    for (const node of [...progress.tail, this.#plain]) node.remove();
    if (consumed) {
      this.#append(finished);
      progress.consumed += consumed - progress.reopen.length;
      progress.reopen = reopen;
      progress.hasSplitCode ||= reopen !== "";
    }
    progress.tail = this.#append(tail);
  }

  /** @param {string} html From the server, which escapes all of the model's own. @returns The nodes added. */
  #append(html) {
    const { content } = Object.assign(document.createElement("template"), { innerHTML: html });
    const continued = [];
    if (this.#progress.reopen) {
      continued.push(...find(content, "code").childNodes);
      find(content, "pre").remove();
      find(this.element, ":scope > :last-child code").append(...continued);
    }
    for (const pre of content.querySelectorAll("pre")) frame(pre);
    const blocks = [...content.children];
    this.element.append(...blocks);
    return [...continued, ...blocks];
  }

  #clear() {
    this.#progress = new Progress();
    this.element.replaceChildren();
  }
}

/** @param {HTMLPreElement} pre */
function frame(pre) {
  const figure = clone("code", { span: pre.dataset.language ?? "" });
  pre.replaceWith(figure);
  figure.append(pre);
  copyOnClick(find(figure, "button"), () => (pre.textContent ?? "").replace(/\n$/, ""));
}
