/** The box where a message is written, with its files. */

import { clone, find, findAs } from "./dom.js";

/** @typedef {{maxAttachments: number, maxAttachmentBytes: number, maxFrameBytes: number}} Limits */

export class Composer {
  /** @type {Limits | null} Until they are known, the server alone enforces them. */
  limits = null;
  /** @type {File[]} */
  #files = [];
  #form;
  #field;
  #report;

  /**
   * @param {HTMLFormElement} form
   * @param {{send: (content: string, files: File[]) => void, stop: () => void, report: (problem: string) => void}} host
   */
  constructor(form, { send, stop, report }) {
    const field = findAs(form, "textarea", HTMLTextAreaElement);
    const picker = findAs(form, "input", HTMLInputElement);
    this.#form = form;
    this.#field = field;
    this.#report = report;

    form.onsubmit = (event) => {
      event.preventDefault();
      if (!field.value.trim()) return;
      send(field.value, this.#files);
      field.value = "";
      this.#setFiles([]);
      this.focus();
    };
    field.oninput = () => this.#fit();
    field.onkeydown = (event) => {
      if (event.key === "Escape" && !isComposing(event) && !find(form, ".stop").hidden) stop();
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
    document.ondragover = document.ondrop = (event) => {
      if (!event.dataTransfer?.types.includes("Files")) return;
      event.preventDefault();
      if (event.type === "drop") this.#attach(event.dataTransfer.files);
    };
    this.#fit();
  }

  /** @param {boolean} isBusy */
  setBusy(isBusy) {
    find(this.#form, ".stop").hidden = !isBusy;
  }

  /** Gives back a message that was not taken. @param {string} content @param {File[]} files */
  restore(content, files) {
    this.#field.value = [content, this.#field.value].filter(Boolean).join("\n\n");
    this.#setFiles([...files, ...this.#files]);
  }

  /** Not on a phone, where the keyboard would cover the answer. */
  focus() {
    if (!isTouch()) this.#field.focus();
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
  #problemWith({ name, size }) {
    if (!this.limits) return null;
    const { maxAttachments, maxAttachmentBytes, maxFrameBytes } = this.limits;
    const base64Bytes = (this.#files.reduce((sum, file) => sum + file.size, size) * 4) / 3;
    if (this.#files.length >= maxAttachments) return `A message may have ${maxAttachments} files.`;
    if (size > maxAttachmentBytes) return `${name} is larger than ${maxAttachmentBytes / 1e6} MB.`;
    return base64Bytes > maxFrameBytes ? `${name} would make this message too large.` : null;
  }

  /** @param {File[]} files */
  #setFiles(files) {
    this.#files = files;
    const chips = files.map((file) => {
      const chip = clone("upload", { span: file.name });
      const remove = find(chip, "button");
      remove.ariaLabel = `Remove ${file.name}`;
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
    field.placeholder = this.#files.length ? "Say something about these files" : "Write a message";
    findAs(this.#form, ".send", HTMLButtonElement).disabled = !field.value.trim();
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
