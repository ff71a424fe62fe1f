/** The box where a message is written, with its files. */

import { clone, find, findAs } from "./dom.js";
import { t } from "./look.js";

/** @typedef {{maxAttachments: number, maxAttachmentBytes: number, maxFrameBytes: number}} Limits */

export class Composer {
  /** @type {Limits | null} Until they are known, the server alone enforces them. */
  #limits = null;
  onChange = () => {};
  /** @type {File[]} */
  #files = [];
  #form;
  #field;
  #report;

  /**
   * @param {HTMLFormElement} form
   * @param {HTMLElement} dropZone
   * @param {{send: (content: string, files: File[]) => void, stop: () => void, report: (problem: string) => void}} host
   */
  constructor(form, dropZone, { send, stop, report }) {
    const field = findAs(form, "textarea", HTMLTextAreaElement);
    const picker = findAs(form, "input", HTMLInputElement);
    this.#form = form;
    this.#field = field;
    this.#report = report;

    form.onsubmit = (event) => {
      event.preventDefault();
      if (this.#isEmpty) return;
      const { text, files } = this.draft;
      this.draft = { text: "", files: [] };
      send(text, files);
    };
    field.oninput = () => this.#fit();
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !isComposing(event) && !find(form, ".stop").hidden) {
        event.preventDefault();
        stop();
      }
      sendOnEnter(event, form);
    };
    find(form, ".stop").onclick = () => {
      stop();
      this.focus();
    };

    find(form, ".attach").onclick = () => picker.click();
    picker.onchange = () => {
      this.#attach(picker.files ?? []);
      picker.value = "";
    };
    field.onpaste = ({ clipboardData }) => {
      // A word processor adds a picture of the text that it copies.
      if (clipboardData && !clipboardData.types.includes("text/rtf")) this.#attach(clipboardData.files);
    };
    dropZone.ondragover = dropZone.ondrop = (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      if (event.type === "drop") this.#attach(event.dataTransfer.files);
    };
    this.#fit();
    // A box that is hidden cannot be measured, and one that changes its width wraps anew.
    let width = 0;
    new ResizeObserver(() => {
      if (width !== form.clientWidth) requestAnimationFrame(() => growToFit(field));
      width = form.clientWidth;
    }).observe(form);
  }

  get draft() {
    return { text: this.#field.value, files: this.#files };
  }

  set draft({ text, files }) {
    if (this.#field.value !== text) this.#field.value = text;
    this.#setFiles(files);
  }

  get #isEmpty() {
    return !this.#field.value.trim() && !this.#files.length;
  }

  /** @param {Limits} limits */
  setLimits(limits) {
    this.#limits = limits;
    find(this.#form, ".attach").hidden = limits.maxAttachments === 0;
  }

  /** @param {boolean} isBusy */
  setBusy(isBusy) {
    find(this.#form, ".stop").hidden = !isBusy;
  }

  /** Gives back a message that was not taken. @param {string} content @param {File[]} files */
  restore(content, files) {
    const text = [content, this.#field.value].filter(Boolean).join("\n\n");
    this.draft = { text, files: [...files, ...this.#files] };
  }

  /** Not on a phone, where the keyboard would cover the answer. */
  focus() {
    if (!isTouch()) this.#field.focus({ preventScroll: true });
  }

  /** @param {Iterable<File>} files */
  #attach(files) {
    for (const file of files) {
      const problem = this.#problemWith(file);
      if (problem) this.#report(problem);
      else this.#setFiles([...this.#files, file]);
    }
  }

  /** @param {File} file */
  #problemWith({ name, size, type }) {
    if (!this.#limits) return null;
    const { maxAttachments, maxAttachmentBytes, maxFrameBytes } = this.#limits;
    const base64Bytes = (this.#files.reduce((sum, file) => sum + file.size, size) * 4) / 3;
    if (this.#files.length >= maxAttachments) return t("too_many_files", { count: maxAttachments });
    // The server shrinks a large image. Some browsers give a HEIC file no type.
    const isImage = type.startsWith("image/") || /\.hei[cf]$/i.test(name);
    if (size > maxAttachmentBytes && !isImage) {
      return t("file_too_large", { name, size: maxAttachmentBytes / 1e6 });
    }
    return base64Bytes > maxFrameBytes ? t("message_too_large", { name }) : null;
  }

  /** @param {File[]} files */
  #setFiles(files) {
    this.#files = files;
    const chips = files.map((file) => {
      const chip = clone("upload", { span: file.name });
      const remove = find(chip, "button");
      remove.ariaLabel = t("remove_file", { name: file.name });
      remove.onclick = () => {
        this.#setFiles(files.filter((other) => other !== file));
        this.focus();
      };
      return chip;
    });
    find(this.#form, ".files").replaceChildren(...chips);
    this.#fit();
  }

  #fit() {
    const field = this.#field;
    growToFit(field);
    field.placeholder = t(this.#files.length ? "placeholder_files" : "placeholder");
    field.dir = field.value ? "auto" : ""; // The placeholder follows the page's direction.
    findAs(this.#form, ".send", HTMLButtonElement).disabled = this.#isEmpty;
    this.onChange();
  }
}

/** Shift+Enter starts a new line, and so does Enter on a phone. @param {KeyboardEvent} event @param {HTMLFormElement} form */
export function sendOnEnter(event, form) {
  if (event.key !== "Enter" || event.shiftKey || isComposing(event) || isTouch()) return;
  event.preventDefault();
  form.requestSubmit();
}

/** @param {HTMLTextAreaElement} field */
export function growToFit(field) {
  field.style.height = "";
  if (field.value) field.style.height = `${field.scrollHeight}px`;
}

/** Safari ends a composition before its Enter. @param {KeyboardEvent} event */
function isComposing(event) {
  return event.isComposing || event.keyCode === 229;
}

function isTouch() {
  return matchMedia("(pointer: coarse)").matches;
}
