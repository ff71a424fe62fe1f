/** Joins the parts of the page to one client. */

/** @import { Frame } from "./hal-client.js" */
import { addressOf, chatInAddress, onTokenChange, storedToken, storeToken, takeToken } from "./address.js";
import { chosenAgent } from "./agents.js";
import { ChatList } from "./chats.js";
import { Composer } from "./composer.js";
import { Conversation } from "./conversation.js";
import { find, findAs, setText } from "./dom.js";
import { HalClient } from "./hal-client.js";
import { addSharedMarkup } from "./markup.js";
import { dismiss, report } from "./notice.js";
import { follow } from "./scroll.js";

const STATUSES = {
  connecting: "Connecting…",
  open: "Connected",
  reconnecting: "Reconnecting…",
  unauthorized: "Signed out",
  closed: "Offline",
};
/** The mock calls the tool that a message names, and takes the argument from between the quotes. */
const HANDOFF_EXAMPLE = 'Hand me over to a human: "My parcel arrived broken"';

addSharedMarkup(document.body);

let token = takeToken() || storedToken();
/** The chat that the address names. A new one has none until its first message. */
let addressed = chatInAddress();
let isForking = false;

const client = new HalClient({ token: () => token, sessionId: addressed });
const sidebar = find(document, "#sidebar");
const signInForm = find(document, "#sign-in");
const tokenField = findAs(document, "#token", HTMLInputElement);
const toBottom = follow(find(document, "#scroller"), find(document, "#latest"));
const chats = new ChatList(client, report);
const conversation = new Conversation(client, { send, retry, askAgain });
const composer = new Composer(findAs(document, "#composer", HTMLFormElement), {
  send,
  stop: () => client.stop(),
  report,
});

/** @param {string} content @param {File[]} attachments @param {string} [agent] */
async function send(content, attachments = [], agent = chosenAgent()) {
  dismiss();
  toBottom();
  composer.focus();
  const ending = await client.send(content, { attachments, agent }).catch(() => null); // The chat was left.
  if (ending?.status === "rejected") composer.restore(content, attachments);
}

/** Go on with the failed turn, in the same chat. */
function retry() {
  dismiss();
  toBottom();
  composer.focus();
  client.retry();
}

/** Edit or regenerate. The old chat stays as it was. @param {number} index @param {string} [content] */
async function askAgain(index, content) {
  const start = client.entries.findLastIndex((entry, at) => at <= index && entry?.role === "user");
  const message = client.entries[start];
  if (isForking || message?.role !== "user") return;
  isForking = true;
  try {
    const { sessionId: from, agent } = client;
    const files = await Promise.all(
      (message.attachments ?? []).map(async ({ id, name }) => new File([await client.file(id)], name)),
    );
    if (client.sessionId !== from) return;
    goTo(await client.fork(start));
    send(content ?? message.content, files, agent);
  } catch (error) {
    report(error);
  } finally {
    isForking = false;
  }
}

/** @param {string | null} chat */
function goTo(chat) {
  if (chat !== chatInAddress()) history.pushState(null, "", addressOf(chat));
  openAddressed();
}

function openAddressed() {
  for (const { content, attachments, queued } of client.pending) {
    if (!queued && client.status !== "open") composer.restore(content, attachments);
  }
  addressed = chatInAddress();
  dismiss();
  closeDrawer();
  client.open(addressed);
  toBottom();
  composer.focus();
}

function closeDrawer() {
  sidebar.togglePopover(false);
}

/** @param {string | null} given */
function signIn(given) {
  token = given;
  client.close();
  client.connect();
}

function show() {
  const { status, sessionId, entries, pending } = client;
  const isSignedOut = status === "unauthorized" || (status === "connecting" && !signInForm.hidden);
  if (signInForm.hidden !== !isSignedOut || find(document, "#app").hidden !== isSignedOut) {
    signInForm.hidden = !isSignedOut;
    find(document, "#app").hidden = isSignedOut;
    (isSignedOut ? tokenField : composer).focus();
  }
  const connection = find(document, "#connection");
  setText(connection, STATUSES[status]);
  connection.classList.toggle("live", status === "open");
  find(document, "#sign-out").hidden = !token;
  composer.setBusy(client.busy);
  conversation.show();
  chats.markOpen();

  const chat = entries.length || pending.length ? sessionId : null;
  const isKnown = status === "open" || !sessionId;
  if (isKnown && chat !== addressed) history.replaceState(null, "", addressOf((addressed = chat)));
}

async function loadInfo() {
  const info = await (await client.request("ui/api/info")).json();
  composer.limits = info;
  conversation.loadViews(info.views);
  find(document, "#mock").hidden = !info.mock;
  conversation.moreExamples = info.mock ? [...(info.staff ? [HANDOFF_EXAMPLE] : []), "Show me some Markdown"] : [];
  conversation.show();
  if (info.staff) await conversation.ratings.load();
}

/** @param {Frame} frame */
function receive(frame) {
  conversation.receive(frame);
  if (frame.type === "connected") {
    if (token) storeToken(token); // Only now, so that a stale link does not replace a token that works.
    if (addressed && !frame.resumed && !client.pending.length) report("That chat no longer exists.");
    loadInfo().catch(() => {}); // Asked again at the next connection.
  }
  const isFirstMessage = frame.type === "entry_upsert" && client.entries.length === 1;
  if (["connected", "stream_end", "chat_titled"].includes(frame.type) || isFirstMessage) chats.refresh();
}

/** @param {Event} event */
const detail = (event) => /** @type {CustomEvent} */ (event).detail;

client.addEventListener("change", show);
client.addEventListener("frame", (event) => {
  if (["entry_delta", "child"].includes(detail(event).type)) conversation.showEntries();
  else receive(detail(event));
});
client.addEventListener("error", (event) => {
  if (detail(event).code !== "UNAUTHORIZED") return report(detail(event));
  setText(find(document, "#sign-in-problem"), token ? "That token was not accepted. It may have expired." : "");
});

signInForm.onsubmit = (event) => {
  event.preventDefault();
  signIn(tokenField.value.trim());
  tokenField.value = "";
};
find(document, "#sign-out").onclick = () => {
  storeToken(null);
  history.replaceState(null, "", addressOf(null));
  location.reload();
};
find(document, "#new-chat").onclick = () => goTo(null);
sidebar.onclick = ({ target }) => {
  if (target instanceof HTMLAnchorElement) closeDrawer();
};
addEventListener("hashchange", () => {
  const linked = takeToken();
  if (linked) signIn(linked);
  if (chatInAddress() !== addressed) openAddressed();
});
addEventListener("focus", () => client.status === "open" && chats.refresh());
onTokenChange(() => (storedToken() ? signIn(storedToken()) : location.reload()));

client.connect();
