/** The icons, the sign-in form and the entries' templates, which the chat page and the staff console share. */

const MARKUP = `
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
  </svg>

  <form id="sign-in" hidden>
    <img src="${new URL("icon.svg", import.meta.url)}" alt="" width="44" height="44">
    <h1>Sign in</h1>
    <p>Paste your access token, or open the link that the server printed when it started.</p>
    <label for="token">Access token</label>
    <input id="token" type="password" autocomplete="off" required aria-describedby="sign-in-problem">
    <p id="sign-in-problem" class="problem" role="alert"></p>
    <button class="primary">Continue</button>
  </form>

  <div id="announcer" class="unseen" aria-live="polite"></div>

  <template id="t-user">
    <article class="entry user" aria-label="You">
      <p class="sender note"></p>
      <div class="files"></div>
      <div class="bubble" dir="auto"></div>
      <form hidden>
        <textarea aria-label="Edited message" required></textarea>
        <div class="buttons"><button class="primary">Send in a new chat</button><button type="button" class="secondary cancel">Cancel</button></div>
      </form>
      <div class="actions">
        <button class="icon copy" aria-label="Copy message" title="Copy"><svg aria-hidden="true"><use href="#i-copy"/></svg></button>
        <button class="icon edit" aria-label="Edit" title="Edit"><svg aria-hidden="true"><use href="#i-edit"/></svg></button>
      </div>
      <div class="note-views"></div>
    </article>
  </template>
  <template id="t-assistant">
    <article class="entry assistant" aria-label="Assistant">
      <p class="sender note" dir="auto"></p>
      <div class="prose" dir="auto"></div>
      <p class="cut-short note" hidden>This answer was cut short.</p>
      <div class="note-views"></div>
      <div class="actions">
        <button class="icon copy" aria-label="Copy answer" title="Copy"><svg aria-hidden="true"><use href="#i-copy"/></svg></button>
        <button class="icon again" aria-label="Regenerate" title="Regenerate in a new chat"><svg aria-hidden="true"><use href="#i-again"/></svg></button>
      </div>
    </article>
  </template>
  <template id="t-thinking">
    <details class="entry thinking"><summary></summary><div dir="auto"></div></details>
  </template>
  <template id="t-tool">
    <article class="entry tool" aria-label="Tool call">
      <details>
        <summary><svg aria-hidden="true"><use href="#i-tool"/></svg><span class="name"></span><span class="status"></span></summary>
        <dl></dl>
      </details>
      <p class="progress note" hidden></p>
      <p class="review note" hidden><span></span> <q dir="auto"></q></p>
      <div class="files"></div>
      <div class="prompt"></div>
      <details class="child" hidden><summary><bdi class="agent"></bdi></summary><div class="work"></div></details>
    </article>
  </template>
  <template id="t-approval">
    <form>
      <fieldset>
        <legend>May the assistant do this?</legend>
        <p class="warning" dir="auto"></p>
        <input aria-label="Reason, if you deny" placeholder="Reason, if you deny (optional)">
        <div class="buttons">
          <button type="button" class="primary" value="allow">Allow</button>
          <button type="button" class="secondary" value="allow_and_remember" title="Allow every call of this tool in this chat">Allow in this chat</button>
          <button type="button" class="secondary" value="deny">Deny</button>
        </div>
      </fieldset>
    </form>
  </template>
  <template id="t-question">
    <form>
      <fieldset>
        <legend dir="auto"></legend>
        <div class="options"></div>
        <input class="own" aria-label="Your own answer" placeholder="Your own answer">
        <div class="buttons"><button class="primary">Answer</button></div>
      </fieldset>
    </form>
  </template>
  <template id="t-option"><label><input name="option"><span dir="auto"></span></label></template>
  <template id="t-file">
    <button type="button" class="file"><svg aria-hidden="true"><use href="#i-file"/></svg><span></span></button>
  </template>
  <template id="t-code">
    <figure class="code">
      <figcaption><span></span><button class="icon copy-code" aria-label="Copy code" title="Copy"><svg aria-hidden="true"><use href="#i-copy"/></svg></button></figcaption>
    </figure>
  </template>
`;

/** Call it before any other module looks for these elements. @param {HTMLElement} parent */
export function addSharedMarkup(parent) {
  parent.insertAdjacentHTML("afterbegin", MARKUP);
}
