/** Typed access to elements and templates. */

import { t } from "./look.js";

/** @type {Map<string, HTMLTemplateElement>} By id. All the chats in a document share them. */
const templates = new Map();
/** @type {WeakRef<HTMLElement>[]} One for each chat in the document. */
const announcers = [];

/** Appends markup of our own, and keeps its templates for `clone`. @param {HTMLElement} parent @param {string} markup */
export function addMarkup(parent, markup) {
  const { content } = Object.assign(document.createElement("template"), { innerHTML: markup });
  for (const template of content.querySelectorAll("template")) {
    templates.set(template.id, template);
    template.remove();
  }
  const announcer = content.getElementById("announcer");
  if (announcer) announcers.push(new WeakRef(announcer));
  parent.append(content);
}

/**
 * @template {Element} T
 * @param {ParentNode} root @param {string} selector @param {new () => T} type @returns {T}
 */
export function findAs(root, selector, type) {
  const found = root.querySelector(selector);
  if (found instanceof type) return found;
  throw new Error(`The page has no ${type.name} at ${selector}.`);
}

/** @param {ParentNode} root @param {string} selector */
export function find(root, selector) {
  return findAs(root, selector, HTMLElement);
}

/** A copy of the template `t-NAME`. @param {string} name @param {Record<string, string>} [texts] By selector. */
export function clone(name, texts = {}) {
  const template = templates.get(`t-${name}`);
  if (!template) throw new Error(`The page has no template ${name}.`);
  const copy = document.importNode(template.content, true);
  for (const [selector, text] of Object.entries(texts)) find(copy, selector).textContent = text;
  return find(copy, "*");
}

/** Leaves the same text alone, so that a selection lasts and nothing is announced twice. @param {Node} node @param {string} text */
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

/** Moves only the children that are out of place, so that focus lasts. @param {Element} parent @param {Element[]} children */
export function setChildren(parent, children) {
  const kept = new Set(children);
  for (const child of [...parent.children]) if (!kept.has(child)) child.remove();
  let next = parent.firstElementChild;
  for (const child of children) {
    if (child === next) next = child.nextElementSibling;
    else parent.insertBefore(child, next);
  }
}

/** Says it to screen readers. @param {string} text */
export function announce(text) {
  const shown = announcers.map((each) => each.deref()).find((each) => each?.checkVisibility());
  if (shown) shown.textContent = text;
}

/** @param {HTMLElement} button @param {() => string} text */
export function copyOnClick(button, text) {
  button.onclick = async () => {
    if (navigator.clipboard) await navigator.clipboard.writeText(text());
    else copyOverPlainHttp(text());
    const icon = findAs(button, "use", SVGUseElement);
    icon.href.baseVal = "#i-check";
    setTimeout(() => (icon.href.baseVal = "#i-copy"), 1500);
    announce(t("copied"));
  };
}

/** @param {string} text */
function copyOverPlainHttp(text) {
  /** @param {ClipboardEvent} event */
  const fill = (event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** A key handler that uses Escape up, so that it does not also close a widget. @param {() => void} action */
export function onEscape(action) {
  return (/** @type {KeyboardEvent} */ event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.preventDefault();
    action();
  };
}
