/** The markup of a chat: its list, its conversation and its message box. The page and the widget both use it. */

import { addMarkup } from "./dom.js";
import { html, LOGO } from "./look.js";
import { icon, iconButton } from "./markup.js";

/** @param {HTMLElement} parent @param {boolean} isEmbedded The host page then has the `main` and the `h1`. */
export function addLayout(parent, isEmbedded) {
  const [main, heading] = isEmbedded ? ["section", "h2"] : ["main", "h1"];
  addMarkup(parent, `
  <div id="app" class="chat" hidden>
    <nav id="sidebar" aria-label="${html("chats")}">
      <div class="brand"><img src="${LOGO}" alt="" height="26"><bdi></bdi></div>
      <button id="new-chat" class="secondary">${icon("plus")}${html("new_chat")}</button>
      <input id="search" type="search" maxlength="200" aria-label="${html("search_chats")}" placeholder="${html("search_chats")}">
      <div class="chats">
        <ul id="chats"></ul>
        <p id="no-matches" class="note" role="status" hidden>${html("no_matches")}</p>
        <button id="older" class="quiet" hidden>${html("older_chats")}</button>
      </div>
      <div id="panels"></div>
      <button id="sign-out" class="quiet" hidden>${html("sign_out")}</button>
    </nav>
    <div id="scrim"></div>

    <${main} id="main">
      <header>
        ${iconButton("menu", "show_chats", 'id="menu" aria-expanded="false"')}
        <${heading} id="title"></${heading}>
        <span id="agent" title="${html("agent")}" hidden></span>
        <div id="versions" role="group" aria-label="${html("versions")}" hidden>
          ${iconButton("previous", "previous_version")}<span class="note"></span>${iconButton("next", "next_version")}
        </div>
        <span id="connection" role="status"><span></span></span>
        ${iconButton("close", "close_chat", 'id="close-chat" hidden')}
      </header>

      <div id="scroller" tabindex="0" role="region" aria-label="${html("conversation")}">
        <div class="column">
          <section id="welcome" hidden>
            <img src="${LOGO}" alt="" height="48">
            <h2 dir="auto">${html("welcome")}</h2>
            <div id="picker" hidden>
              <label>${html("agent")} <select aria-describedby="agent-description"></select></label>
              <p id="agent-description" class="note" dir="auto"></p>
            </div>
            <div id="examples"></div>
          </section>
          <button id="earlier" class="secondary" hidden>${html("show_earlier")}</button>
          <div id="entries"></div>
          <div id="working" hidden>
            <span role="img" aria-label="${html("working")}"><i></i><i></i><i></i></span>
            <span class="note" role="status"></span>
          </div>
          <p id="ending" class="note" role="status" hidden><span dir="auto"></span><button class="secondary">${html("try_again")}</button></p>
          <div id="outbox"></div>
        </div>
      </div>

      <footer class="column">
        ${iconButton("down", "latest", 'id="latest" hidden')}
        <div id="notice" role="alert" hidden><span dir="auto"></span>${iconButton("close", "dismiss")}</div>
        <p id="held" role="status" hidden>${icon("person")}<span></span></p>
        <form id="composer">
          <div class="files"></div>
          <input type="file" hidden multiple>
          ${iconButton("plus", "attach")}
          <textarea rows="1" aria-label="${html("message")}"></textarea>
          ${iconButton("stop", "stop", "hidden")}
          <button class="icon send" aria-label="${html("send")}" title="${html("send")}">${icon("up")}</button>
        </form>
        <p id="mock" class="note" hidden></p>
      </footer>
    </${main}>
  </div>

  <dialog id="rename" aria-labelledby="rename-title">
    <form method="dialog">
      <h2 id="rename-title">${html("rename_chat")}</h2>
      <input aria-label="${html("chat_title")}" dir="auto" maxlength="120" required pattern=".*\\S.*">
      <div class="buttons"><button class="primary" value="yes">${html("save")}</button><button class="secondary" formnovalidate>${html("cancel")}</button></div>
    </form>
  </dialog>
  <dialog id="erase" aria-labelledby="erase-title">
    <form method="dialog">
      <h2 id="erase-title">${html("delete_chat")}</h2>
      <p></p>
      <p class="warning" role="status"></p>
      <div class="buttons"><button class="primary danger" value="yes">${html("delete")}</button><button class="secondary" autofocus>${html("cancel")}</button></div>
    </form>
  </dialog>

  <template id="t-chat">
    <li>
      <a><bdi></bdi></a>
      <span class="waiting" role="img" aria-label="${html("waiting")}" title="${html("waiting")}"></span>
      <time class="note"></time>
      ${iconButton("edit", "rename")}${iconButton("bin", "delete")}
    </li>
  </template>
  <template id="t-panel">
    <dialog class="panel">
      <form method="dialog"><h2></h2><button class="icon" aria-label="${html("close")}">${icon("close")}</button></form>
      <div class="body"></div>
      <p class="problem" role="alert"></p>
      <p class="result note" role="status"></p>
    </dialog>
  </template>
  <template id="t-item">
    <li><div><p class="title" dir="auto"></p><p class="detail note" dir="auto"></p><p class="note"></p></div><div class="buttons"></div></li>
  </template>
  <template id="t-button"><button class="secondary" dir="auto"></button></template>
  <template id="t-unsent">
    <div class="entry user unsent"><div class="bubble" dir="auto"></div><p class="note"></p></div>
  </template>
  <template id="t-thumbs">
    <span class="thumbs" hidden>
      ${iconButton("thumb-up", "good_answer", 'value="up"')}${iconButton("thumb-down", "bad_answer", 'value="down"')}
    </span>
  </template>
  <template id="t-comment">
    <div class="comment">
      <p class="note" hidden><q dir="auto"></q> <button class="quiet">${html("edit_comment")}</button></p>
      <form hidden>
        <textarea rows="2" maxlength="5000" aria-label="${html("comment")}" placeholder="${html("comment_placeholder")}"></textarea>
        <div class="buttons"><button class="primary">${html("send_comment")}</button><button type="button" class="secondary cancel">${html("not_now")}</button></div>
      </form>
    </div>
  </template>
  <template id="t-upload">
    <div class="file">${icon("file")}<span dir="auto"></span><button type="button" class="icon">${icon("close")}</button></div>
  </template>`);
}
