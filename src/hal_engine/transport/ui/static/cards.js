/** The cards that a host page draws from tools' data. Each is a child of `<hal-chat>`, so the host's own styles apply. */

/** @import { ToolEntry } from "./hal-client.js" */

/**
 * @typedef {(element: HTMLElement, data: any, call: {toolName: string, toolInput: object}) => unknown} DrawCard
 * @typedef {{call: ToolEntry, card?: HTMLElement, draw?: DrawCard | undefined}} Place
 */

export class Cards {
  #host;
  /** @type {Map<string, DrawCard>} By the tool's name. */
  #drawers = new Map();
  /** @type {Map<HTMLElement, Place>} For each shown call that has data, by the element that holds its slot. */
  #places = new Map();
  #slots = 0;

  /** @param {HTMLElement} host */
  constructor(host) {
    this.#host = host;
  }

  /** @param {string} toolName @param {DrawCard} draw @returns {() => void} A function that removes the tool's cards. */
  register(toolName, draw) {
    if (typeof draw !== "function") throw new TypeError(`The card for ${toolName} needs a function that draws it.`);
    const redraw = () => this.#places.forEach(({ call }, holder) => this.draw(holder, call));
    this.#drawers.set(toolName, draw);
    redraw();
    return () => {
      if (this.#drawers.get(toolName) === draw) this.#drawers.delete(toolName);
      redraw();
    };
  }

  /** A call's data never changes, so each card is drawn once. @param {HTMLElement} holder @param {ToolEntry} call */
  async draw(holder, call) {
    const { data, toolName, toolInput, status } = call;
    if (data === undefined || status !== "done") return;
    const place = this.#places.get(holder) ?? { call };
    const draw = this.#drawers.get(toolName);
    this.#places.set(holder, place);
    if (place.draw === draw) return;
    place.draw = draw;
    place.card?.remove();
    holder.replaceChildren();
    if (!draw) return;
    const name = `card-${++this.#slots}`;
    const slot = holder.appendChild(Object.assign(document.createElement("slot"), { name }));
    const card = (place.card = this.#host.appendChild(Object.assign(document.createElement("div"), { slot: name })));
    try {
      await draw(card, structuredClone(data), { toolName, toolInput: structuredClone(toolInput) });
    } catch (error) {
      console.error(`The card for ${toolName} failed, so the plain one is shown.`, error);
      card.remove();
      slot.remove();
    }
  }

  /** Removes the cards of calls that are no longer shown. */
  removeOrphans() {
    for (const [holder, { card }] of this.#places) {
      if (holder.getRootNode() === this.#host.shadowRoot) continue;
      card?.remove();
      this.#places.delete(holder);
    }
  }
}
