/** What outlives a reload: the token, in the browser's storage, and the open chat, in the fragment. */

import { store, stored } from "./storage.js";

/** Each page has its own, so that a customer and a member of staff can be signed in side by side. */
const TOKEN_KEY = `hal-token:${new URL(".", location.href).pathname}`;

export function fragment() {
  return new URLSearchParams(location.hash.slice(1));
}

export function storedToken() {
  return stored(TOKEN_KEY);
}

/** @param {string | null} token */
export function storeToken(token) {
  store(TOKEN_KEY, token);
}

/** @param {() => void} action Runs when another tab signs in or out. */
export function onTokenChange(action) {
  addEventListener("storage", ({ key }) => key === TOKEN_KEY && action());
}

/** Takes `#token=` out of the address bar and out of this step of the history. */
export function takeToken() {
  const fields = fragment();
  const token = fields.get("token");
  fields.delete("token");
  if (token !== null) history.replaceState(null, "", addressWith(fields));
  return token;
}

export function chatInAddress() {
  return fragment().get("chat") || null;
}

/** @param {string | null} chat */
export function addressOf(chat) {
  return addressWith(new URLSearchParams(chat ? { chat } : {}));
}

/** @param {URLSearchParams} fields */
function addressWith(fields) {
  return location.pathname + location.search + (String(fields) && `#${fields}`);
}
