/** The icons and the entries' templates, which the chat page, the widget and the staff console share. */

/** @import { TextKey } from "./look.js" */
import { addMarkup } from "./dom.js";
import { html } from "./look.js";

const ICONS = `
  <svg hidden>
    <symbol id="i-plus" viewBox="0 0 20 20"><path d="M10 4v12M4 10h12"/></symbol>
    <symbol id="i-menu" viewBox="0 0 20 20"><path d="M3 6h14M3 14h9"/></symbol>
    <symbol id="i-up" viewBox="0 0 20 20"><path d="M10 16V4M5 9l5-5 5 5"/></symbol>
    <symbol id="i-down" viewBox="0 0 20 20"><path d="M10 4v12M5 11l5 5 5-5"/></symbol>
    <symbol id="i-stop" viewBox="0 0 20 20"><path d="M6 6h8v8H6z" fill="currentColor"/></symbol>
    <symbol id="i-close" viewBox="0 0 20 20"><path d="M5.5 5.5l9 9M14.5 5.5l-9 9"/></symbol>
    <symbol id="i-copy" viewBox="0 0 20 20"><rect x="7" y="7" width="10" height="10" rx="2"/><path d="M3 12V5a2 2 0 0 1 2-2h7"/></symbol>
    <symbol id="i-check" viewBox="0 0 20 20"><path d="M4 10.5l4 4 8-9"/></symbol>
    <symbol id="i-edit" viewBox="0 0 20 20"><path d="M3.5 16.5l1-4 9-9 3 3-9 9zM11.5 5.5l3 3"/></symbol>
    <symbol id="i-again" viewBox="0 0 20 20"><path d="M16.3 11.5a6.5 6.5 0 1 1-.7-4.7M16 3v4h-4"/></symbol>
    <symbol id="i-bin" viewBox="0 0 20 20"><path d="M3.5 6h13M8 3h4M5.5 6l.7 11h7.6l.7-11"/></symbol>
    <symbol id="i-file" viewBox="0 0 20 20"><path d="M5 3h6l4 4v10H5zM11 3v4h4"/></symbol>
    <symbol id="i-tool" viewBox="0 0 20 20"><path d="M11 2.5l-6.5 9H10l-1 6 6.5-9H10z"/></symbol>
    <symbol id="i-person" viewBox="0 0 20 20"><circle cx="10" cy="6.5" r="3.25"/><path d="M4 17a6 5 0 0 1 12 0"/></symbol>
    <symbol id="i-thumb-up" viewBox="0 0 20 20"><path d="M3 9h3v8H3zM6 9l3.5-6a2 2 0 0 1 2 2.3L11 8h4.5a1.5 1.5 0 0 1 1.5 1.8l-1.3 6a1.5 1.5 0 0 1-1.5 1.2H6"/></symbol>
    <symbol id="i-thumb-down" viewBox="0 0 20 20"><path d="M17 11h-3V3h3zM14 11l-3.5 6a2 2 0 0 1-2-2.3L9 12H4.5A1.5 1.5 0 0 1 3 10.2l1.3-6A1.5 1.5 0 0 1 5.8 3H14"/></symbol>
    <symbol id="i-previous" viewBox="0 0 20 20"><path d="M12 5l-5 5 5 5"/></symbol>
    <symbol id="i-next" viewBox="0 0 20 20"><path d="M8 5l5 5-5 5"/></symbol>
  </svg>`;

/** @param {string} name */
export function icon(name) {
  return `<svg aria-hidden="true"><use href="#i-${name}"/></svg>`;
}

/** A button that shows only an icon. Its label's key is also its class. @param {string} name @param {TextKey} label */
export function iconButton(name, label, attributes = "") {
  const text = html(label);
  return `<button type="button" class="icon ${label}" aria-label="${text}" title="${text}" ${attributes}>${icon(name)}</button>`;
}

/** Call it once the look has loaded, and before any other module looks for these elements. @param {HTMLElement} parent */
export function addSharedMarkup(parent) {
  addMarkup(parent, `${ICONS}
  <div id="announcer" class="unseen" aria-live="polite"></div>

  <template id="t-user">
    <article class="entry user">
      <p class="sender note"></p>
      <div class="files"></div>
      <div class="bubble" dir="auto"></div>
      <form hidden>
        <textarea aria-label="${html("edited_message")}" dir="auto" required></textarea>
        <div class="buttons"><button class="primary">${html("send_version")}</button><button type="button" class="secondary cancel">${html("cancel")}</button></div>
      </form>
      <div class="actions">${iconButton("copy", "copy_message")}${iconButton("edit", "edit")}<time class="note"></time></div>
      <div class="note-views"></div>
    </article>
  </template>
  <template id="t-assistant">
    <article class="entry assistant">
      <p class="sender note"></p>
      <div class="prose" dir="auto"></div>
      <p class="cut-short note" hidden>${html("cut_short")}</p>
      <div class="note-views"></div>
      <div class="actions"><time class="note"></time>${iconButton("copy", "copy_answer")}${iconButton("again", "regenerate")}</div>
    </article>
  </template>
  <template id="t-thinking">
    <details class="entry thinking"><summary></summary><div dir="auto"></div></details>
  </template>
  <template id="t-tool">
    <article class="entry tool" aria-label="${html("tool_call")}">
      <details>
        <summary>${icon("tool")}<span class="name"></span><span class="status"></span></summary>
        <dl dir="ltr"></dl>
      </details>
      <div class="host-card"></div>
      <p class="progress note" dir="auto" hidden></p>
      <p class="review note" hidden><span></span> <q dir="auto"></q></p>
      <p class="asked" dir="auto" hidden></p>
      <p class="outcome note" hidden><span></span> <bdi></bdi></p>
      <div class="files"></div>
      <div class="prompt"></div>
      <details class="child" hidden><summary><bdi class="agent"></bdi></summary><div class="work"></div></details>
      <div class="files from-child"></div>
    </article>
  </template>
  <template id="t-approval">
    <form>
      <fieldset>
        <legend>${html("may_it")}</legend>
        <p class="warning" dir="auto"></p>
        <input aria-label="${html("deny_reason")}" placeholder="${html("deny_reason")}">
        <div class="buttons">
          <button type="button" class="primary" value="allow">${html("allow")}</button>
          <button type="button" class="secondary" value="allow_and_remember" title="${html("allow_in_chat_help")}">${html("allow_in_chat")}</button>
          <button type="button" class="secondary" value="deny">${html("deny")}</button>
        </div>
        <p class="choice note" role="status"></p>
      </fieldset>
    </form>
  </template>
  <template id="t-question">
    <form>
      <fieldset>
        <legend dir="auto"></legend>
        <div class="options"></div>
        <input class="own" aria-label="${html("own_answer")}" placeholder="${html("own_answer")}">
        <div class="buttons"><button class="primary">${html("answer")}</button></div>
        <p class="choice note" role="status"></p>
      </fieldset>
    </form>
  </template>
  <template id="t-option"><label><input name="option"><span dir="auto"></span></label></template>
  <template id="t-file"><button type="button" class="file">${icon("file")}<span dir="auto"></span></button></template>
  <template id="t-viewer">
    <dialog class="viewer">
      <form method="dialog">
        <h2 dir="auto"></h2>
        <button type="button" class="secondary zoom" aria-pressed="false">${html("actual_size")}</button>
        <button type="button" class="secondary save">${html("save")}</button>
        <button class="icon" aria-label="${html("close")}" autofocus>${icon("close")}</button>
      </form>
      <div class="picture" tabindex="0" dir="ltr"></div>
    </dialog>
  </template>
  <template id="t-code">
    <figure class="code" dir="ltr"><figcaption><span></span>${iconButton("copy", "copy_code")}</figcaption></figure>
  </template>`);
}
