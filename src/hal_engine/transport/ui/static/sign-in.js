/** The form that asks for a token, on the chat page and in the staff console. */

import { addMarkup } from "./dom.js";
import { html, LOGO } from "./look.js";

/** @param {HTMLElement} parent */
export function addSignInForm(parent) {
  addMarkup(parent, `
  <form id="sign-in" hidden>
    <img src="${LOGO}" alt="" height="44">
    <h1>${html("sign_in")}</h1>
    <p>${html("sign_in_help")}</p>
    <label for="token">${html("access_token")}</label>
    <input id="token" type="password" autocomplete="off" required aria-describedby="sign-in-problem">
    <p id="sign-in-problem" class="problem" role="alert"></p>
    <button class="primary">${html("continue")}</button>
  </form>`);
}

/** @param {string} pasted A token, or a whole link that holds one. */
export function tokenIn(pasted) {
  const [, fragment] = pasted.trim().match(/^.*?\/.*#(.*)$/) ?? [];
  return new URLSearchParams(fragment).get("token") ?? pasted.trim();
}
