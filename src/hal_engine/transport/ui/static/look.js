/** The name, colour and language that the server's settings give. Every text is in `languages/en.json`. */

/**
 * @typedef {keyof typeof import("../languages/en.json")} TextKey
 * @typedef {{title: string, language: string, direction: string, strings: Record<string, string>,
 *   accent: string | null, onAccent: string | null, suggestions: string[] | null}} Look
 */

export const LOGO = new URL("api/logo", import.meta.url).href;

/** @type {Look} It is set before anything is drawn. */
export let look;

/** @param {Look} given */
export function setLook(given) {
  look = given;
}

/** @param {Record<string, string>} query */
export async function loadLook(query) {
  const response = await fetch(new URL(`api/look?${new URLSearchParams(query)}`, import.meta.url));
  setLook(await response.json());
}

/** @param {HTMLElement} element It holds the whole chat. */
export function applyLook(element) {
  element.lang = look.language;
  element.dir = look.direction;
  if (!look.accent) return;
  element.style.setProperty("--hal-brand", look.accent);
  element.style.setProperty("--hal-on-brand", look.onAccent);
  element.classList.add("branded");
}

/** The text with this key, with each `{name}` filled in. @param {TextKey} key @param {Record<string, unknown>} [values] */
export function t(key, values = {}) {
  return look.strings[key].replace(/\{(\w+)\}/g, (_, name) => String(values[name]));
}

/**
 * Fills an element with a text whose values are each in a `bdi`, so that their direction cannot reorder the sentence.
 * @param {HTMLElement} element @param {TextKey} key @param {Record<string, string>} values
 */
export function setSentence(element, key, values) {
  if (element.textContent === t(key, values)) return;
  const isolated = (/** @type {string} */ textContent) => Object.assign(document.createElement("bdi"), { textContent });
  const parts = look.strings[key].split(/\{(\w+)\}/);
  element.replaceChildren(...parts.map((part, at) => (at % 2 ? isolated(values[part]) : part)));
}

/** A text, escaped for an element or a quoted attribute. @param {TextKey} key */
export function html(key) {
  return t(key).replace(/[&<>"]/g, (character) => `&#${character.charCodeAt(0)};`);
}
