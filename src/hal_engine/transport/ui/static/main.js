/** The chat page: a chat that fills the window, with its place in the address and a form that asks for a token. */

import { addressOf, chatInAddress, onTokenChange, storedToken, storeToken, takeToken } from "./address.js";
import { Chat } from "./chat.js";
import { find, findAs, setText } from "./dom.js";
import { HalClient } from "./hal-client.js";
import { applyLook, loadLook, look, t } from "./look.js";
import { addSignInForm, tokenIn } from "./sign-in.js";

let token = takeToken() || storedToken();
await loadLook({ preferred: navigator.languages.join() });
token = takeToken() || token;
applyLook(document.documentElement);
addSignInForm(document.body);

const signInForm = find(document, "#sign-in");
const tokenField = findAs(document, "#token", HTMLInputElement);
const client = new HalClient({ token: () => token, sessionId: chatInAddress(), storage: true, tail: 100 });
const chat = new Chat(document.body, client, {
  link: addressOf,
  onMove: (id, isStep) => history[isStep ? "pushState" : "replaceState"](null, "", addressOf(id)),
  onTitle: (title) => (document.title = title ? `${title} · ${look.title}` : look.title),
});

/** @param {string | null} given */
function signIn(given) {
  token = given;
  chat.signInAgain();
}

client.addEventListener("change", () => {
  const wasAsking = !signInForm.hidden;
  signInForm.hidden = client.status !== "unauthorized" && (!wasAsking || chat.isShown);
  if (wasAsking === signInForm.hidden) (wasAsking ? chat : tokenField).focus();
  find(document, "#sign-out").hidden = !token;
});
client.addEventListener("frame", ({ detail }) => {
  // Only now, so that a stale link does not replace a token that works.
  if (detail.type === "connected" && token) storeToken(token);
});
client.addEventListener("error", ({ detail }) => {
  if (detail.code === "UNAUTHORIZED") setText(find(document, "#sign-in-problem"), token ? t("token_refused") : "");
});

signInForm.onsubmit = (event) => {
  event.preventDefault();
  signIn(tokenIn(tokenField.value));
  tokenField.value = "";
};
find(document, "#sign-out").onclick = () => {
  chat.forgetDrafts();
  storeToken(null);
  history.replaceState(null, "", addressOf(null));
  location.reload();
};
addEventListener("hashchange", () => {
  const linked = takeToken();
  if (linked) signIn(linked);
  if (chatInAddress() !== chat.id) chat.open(chatInAddress());
});
onTokenChange(() => (storedToken() ? signIn(storedToken()) : location.reload()));

chat.start();
chat.focus();
