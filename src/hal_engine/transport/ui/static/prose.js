/** Shows one Markdown text as it grows. Nodes are changed in place, so focus, scrolling and a selection last. */

import { clone, copyOnClick, find } from "./dom.js";

export class Prose {
  text = "";
  isStreaming = true;
  /** The start of `text` that is shown as HTML. */
  #rendered = "";
  #isFinal = false;
  /** @type {string[]} The HTML of each of the element's children. */
  #blocks = [];
  #plain = Object.assign(document.createElement("p"), { className: "plain" });

  /** @param {HTMLElement} element It needs the class `prose`, and the style sheet prose.css. */
  constructor(element) {
    this.element = element;
    element.dir = "ltr"; // A block that runs the other way says so.
    element.addEventListener("click", ({ target }) => followFootnote(element, target));
  }

  /** Pass the prose to `Markdown.render` afterwards. @param {string} text @param {boolean} isStreaming */
  set(text, isStreaming) {
    if (!text.startsWith(this.#rendered)) {
      this.#rendered = "";
      this.#blocks = [];
      this.element.replaceChildren();
    }
    this.#isFinal &&= text === this.text;
    this.text = text;
    this.isStreaming = isStreaming;
    if (this.#plain.parentNode) this.showPlain();
  }

  get isUpToDate() {
    return this.isStreaming ? this.#rendered === this.text : this.#isFinal;
  }

  /** Shows what has not been rendered as plain text, until it is. */
  showPlain() {
    const rest = this.text.slice(this.#rendered.length);
    if (!rest) return;
    if (this.#plain.firstChild instanceof Text) updateText(this.#plain.firstChild, rest);
    else this.#plain.append(rest);
    if (!this.#plain.parentNode) this.element.append(this.#plain);
  }

  /**
   * Does nothing if the text has been replaced, or something newer is shown.
   * @param {string} html From the server, which escapes all of the model's own. Each top-level block is a line.
   * @param {string} text The Markdown that it was made from.
   * @param {boolean} isWhole Whether the server rendered it as a complete text.
   */
  showHtml(html, text, isWhole) {
    if (text.length < this.#rendered.length || !this.text.startsWith(text)) return;
    const blocks = html.split("\n").slice(0, -1);
    this.#plain.remove();
    const shown = [...this.element.children];
    blocks.forEach((block, index) => {
      if (block === this.#blocks[index]) return;
      if (shown[index]) update(shown[index], parse(block));
      else this.element.append(parse(block));
    });
    for (const extra of shown.slice(blocks.length)) extra.remove();
    this.#blocks = blocks;
    this.#rendered = text;
    this.#isFinal = isWhole && text === this.text;
  }
}

/** @param {string} html One block. @returns {Element} */
function parse(html) {
  const template = Object.assign(document.createElement("template"), { innerHTML: html });
  const content = document.importNode(template.content, true);
  for (const pre of content.querySelectorAll("pre")) frame(pre);
  // A Content Security Policy that forbids the attribute `style` lets a script set the same.
  for (const element of content.querySelectorAll("math [data-style]")) {
    if (element instanceof MathMLElement) element.style.cssText = element.dataset.style ?? "";
  }
  return content.firstElementChild ?? document.createElement("p");
}

/** @param {HTMLPreElement} pre */
function frame(pre) {
  const figure = clone("code", { span: pre.dataset.language ?? "" });
  pre.replaceWith(figure);
  figure.append(pre);
  copyOnClick(find(figure, "button"), () => (pre.textContent ?? "").replace(/\n$/, ""));
}

/** Makes a node that is shown equal to a new one, and keeps all of it that it can. @param {ChildNode} shown @param {ChildNode} wanted */
function update(shown, wanted) {
  if (shown.isEqualNode(wanted)) return;
  if (shown instanceof Text && wanted instanceof Text) return updateText(shown, wanted.data);
  if (!(shown instanceof Element && wanted instanceof Element) || shown.nodeName !== wanted.nodeName) {
    return shown.replaceWith(wanted);
  }
  if (shown.localName === "math") return shown.replaceWith(wanted); // Its `style` attributes cannot be copied.
  if (shown.matches("figcaption button")) return; // It may be showing that it has copied.
  for (const { name } of [...shown.attributes]) if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  for (const { name, value } of wanted.attributes) if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  after.forEach((child, index) => (before[index] ? update(before[index], child) : shown.append(child)));
  for (const extra of before.slice(after.length)) extra.remove();
}

/** Replaces only the end that differs, since setting the whole text would drop a selection. @param {Text} node @param {string} text */
function updateText(node, text) {
  const old = node.data;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/** Footnotes are found inside their own text, since ids would clash between answers. @param {HTMLElement} prose @param {EventTarget | null} pressed */
function followFootnote(prose, pressed) {
  if (!(pressed instanceof HTMLButtonElement)) return;
  const { to, backTo } = pressed.dataset;
  const other = to ? `[data-footnote="${to}"]` : backTo && `[data-to="${backTo}"]`;
  if (other) /** @type {HTMLElement | null} */ (prose.querySelector(other))?.focus();
}
