/** The forms in which a user approves a tool call or answers its question. */

/** @import { HalClient, ToolEntry, Verdict } from "./hal-client.js" */
/** @import { Owner } from "./entries.js" */
import { clone, find, findAs, setText } from "./dom.js";
import { setSentence, t } from "./look.js";

/** @param {Owner} owner @param {string} toolCallId @param {string} warning */
export function approvalForm(owner, toolCallId, warning) {
  const form = clone("approval", { ".warning": warning });
  const reason = findAs(form, "input", HTMLInputElement);
  form.dataset.call = toolCallId;
  form.onsubmit = (event) => event.preventDefault();
  for (const button of form.querySelectorAll("button")) {
    const verdict = /** @type {Verdict} */ (button.value);
    button.onclick = ({ detail: clicks }) => {
      if (clicks <= 1) owner.decide(toolCallId, verdict, verdict === "deny" ? reason.value.trim() : undefined);
    };
  }
  return form;
}

/** @param {Owner} owner @param {ToolEntry} entry */
export function questionForm(owner, { toolCallId, question = "", options = [], multiple }) {
  const form = clone("question", { legend: question });
  const own = findAs(form, ".own", HTMLInputElement);
  const boxes = options.map((value) => {
    const label = find(form, ".options").appendChild(clone("option", { span: value }));
    return Object.assign(findAs(label, "input", HTMLInputElement), { value, type: multiple ? "checkbox" : "radio" });
  });
  if (!multiple) {
    own.oninput = () => boxes.forEach((box) => (box.checked = false));
    for (const box of boxes) box.onchange = () => (own.value = "");
  }
  form.dataset.call = toolCallId;
  form.onsubmit = (event) => {
    event.preventDefault();
    const given = [...boxes.filter((box) => box.checked), own].map(({ value }) => value.trim()).filter(Boolean);
    if (given.length) owner.answer(toolCallId, multiple ? given : given[0]);
    else own.focus();
  };
  return form;
}

/**
 * Shows on each form what the user has chosen, until the server confirms it.
 * @param {HTMLElement} root @param {HalClient["decisions"]} decisions @param {boolean} isConnected
 */
export function showChoices(root, decisions, isConnected) {
  for (const form of root.querySelectorAll("form")) {
    if (!form.dataset.call) continue;
    const decision = decisions[form.dataset.call];
    const buttons = [...form.querySelectorAll("button")].filter(({ value }) => value);
    const pressed = buttons.find(({ value }) => value === decision?.verdict);
    for (const button of buttons) button.className = button === (pressed ?? buttons[0]) ? "primary" : "secondary";
    const choice = pressed?.textContent ?? [decision?.content].flat().join(", ");
    if (decision && !isConnected) setSentence(find(form, ".choice"), "choice_waits", { choice });
    else setText(find(form, ".choice"), decision ? t("sending") : "");
  }
}
