/** In a narrow chat, the list slides over the conversation. It is no popover, since that would leave a widget's box. */

import { find } from "./dom.js";

export class Drawer {
  #root;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.#root = root;
    const [menu, scrim] = [find(root, "#menu"), find(root, "#scrim")];
    const dismiss = () => {
      this.close();
      menu.focus();
    };
    menu.onclick = () => {
      this.#setOpen(true);
      find(root, "#new-chat").focus();
    };
    scrim.onclick = dismiss;
    find(root, "#sidebar").onkeydown = (event) => {
      if (event.key !== "Escape" || menu.ariaExpanded !== "true") return;
      event.preventDefault();
      dismiss();
    };
    // The styles hide the scrim when the chat becomes wide enough for the list.
    new ResizeObserver(() => scrim.offsetWidth || this.close()).observe(scrim);
  }

  close() {
    this.#setOpen(false);
  }

  /** @param {boolean} isOpen */
  #setOpen(isOpen) {
    find(this.#root, "#sidebar").classList.toggle("open", isOpen);
    find(this.#root, "#menu").ariaExpanded = String(isOpen);
    find(this.#root, "#main").inert = isOpen;
  }
}
