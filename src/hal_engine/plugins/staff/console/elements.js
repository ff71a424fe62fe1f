/** Builds elements. A string always becomes a text node, so customers' text can never be markup. */

/** @typedef {Node | string | false | null | undefined} Child A child that is not truthy is left out. */

const SVG = "http://www.w3.org/2000/svg";

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {string | Partial<HTMLElementTagNameMap[Tag]>} properties A string is its classes.
 * @param {Child[]} children
 */
export function create(tag, properties, ...children) {
  const element = document.createElement(tag);
  if (properties) Object.assign(element, typeof properties === "string" ? { className: properties } : properties);
  element.append(...present(children));
  return element;
}

/** @param {string} tag @param {Record<string, string | number>} attributes @param {Child[]} children */
export function createSvg(tag, attributes, ...children) {
  const element = document.createElementNS(SVG, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...present(children));
  return element;
}

/** @param {string} name */
export function icon(name) {
  return createSvg("svg", { "aria-hidden": "true" }, createSvg("use", { href: `#i-${name}` }));
}

/** Right-to-left text in a `bdi` cannot reorder its neighbours. @param {string} text */
export function isolated(text, className = "") {
  return create("bdi", className, text);
}

/** @param {Child[]} children @returns {(Node | string)[]} The children with a dot between each two. */
export function dotted(...children) {
  return present(children).flatMap((child, index) => (index ? [" · ", child] : [child]));
}

/** Leaves equal content alone, so that focus and a selection last. @param {Element} element @param {Child[]} children */
export function fill(element, ...children) {
  const wanted = /** @type {Element} */ (element.cloneNode());
  wanted.append(...present(children));
  if (!wanted.isEqualNode(element)) element.replaceChildren(...wanted.childNodes);
}

/** @param {Child[]} children */
function present(children) {
  return /** @type {(Node | string)[]} */ (children.filter(Boolean));
}

/**
 * Keeps an element for each key from one drawing to the next, so that what is typed or opened in it lasts.
 * @template T
 */
export class Kept {
  /** @type {Map<string, T>} */
  #current = new Map();
  /** @type {Map<string, T>} */
  #previous = new Map();

  /** Start a drawing. Whatever the last one did not ask for is forgotten. */
  begin() {
    this.#previous = this.#current;
    this.#current = new Map();
  }

  /** @param {string} key @param {() => T} make */
  get(key, make) {
    const value = this.#current.get(key) ?? this.#previous.get(key) ?? make();
    this.#current.set(key, value);
    return value;
  }
}
