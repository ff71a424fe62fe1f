/** A tool call's card, with the approval or the question that it waits for. */

/** @import { Review, ToolEntry, Verdict } from "./hal-client.js" */
/** @import { Host, Owner, View } from "./entries.js" */
import { childView } from "./child.js";
import { announce, clone, find, findAs, setText } from "./dom.js";
import { showFiles } from "./files.js";

export const STATUSES = {
  running: "Running",
  awaiting_approval: "Needs approval",
  awaiting_answer: "Needs an answer",
  awaiting_staff: "Waiting for staff",
  awaiting_client: "Running",
  done: "Done",
  failed: "Failed",
  denied: "Denied",
  interrupted: "Interrupted",
};

/** @param {Host} host @returns {View<ToolEntry>} */
export function toolView(host) {
  const element = clone("tool");
  const [progress, prompt] = [find(element, ".progress"), find(element, ".prompt")];
  const child = childView(findAs(element, ".child", HTMLDetailsElement), host);
  return {
    element,
    refreshNotes: child.refreshNotes,
    update(entry) {
      const { status, toolName, toolInput } = entry;
      element.dataset.status = status;
      setText(find(element, ".name"), toolName);
      const label = entry.review?.verdict === "expired" ? "Expired" : (STATUSES[status] ?? status);
      setText(find(element, ".status"), label);
      setText(progress, entry.progress ?? "");
      progress.hidden = !entry.progress;
      showReview(find(element, ".review"), host, entry.review);
      find(element, "dl").replaceChildren(...argumentRows(toolInput));
      showFiles(find(element, ".files"), host, entry.files ?? []);
      child.update(entry);

      // The call is only described in full, with an expiry, once its `tool_status` has come.
      const awaited = entry.expiresAt ? status : null;
      if (prompt.dataset.expiresAt === (entry.expiresAt ?? "")) return;
      prompt.dataset.expiresAt = entry.expiresAt ?? "";
      if (prompt.contains(document.activeElement)) find(element, "summary").focus({ preventScroll: true });
      prompt.replaceChildren();
      if (!host.owner) return;
      if (awaited === "awaiting_approval") {
        findAs(element, "details", HTMLDetailsElement).open = true;
        prompt.append(approval(host.owner, entry));
        announce(`${toolName} needs your approval. ${entry.reason ?? ""}`.trim());
      } else if (awaited === "awaiting_answer") {
        prompt.append(question(host.owner, entry));
        announce(`The assistant asks: ${entry.question}`);
      }
    },
  };
}

/** Says where a call that needs staff stands. @param {HTMLElement} element @param {Host} host @param {Review} [review] */
function showReview(element, host, review) {
  const { verdict, author, reason = "" } = review ?? {};
  const text = {
    pending: "A member of staff has been asked to approve this. You can go on chatting meanwhile.",
    allow: `Allowed by ${author}.`,
    deny: `Denied by ${author}.`,
    expired: "Nobody decided in time, so this was not done.",
    withdrawn: "This request stays with the original chat.",
  }[verdict ?? "pending"];
  element.hidden = !review || (!verdict && !host.owner);
  setText(find(element, "span"), review ? text : "");
  setText(find(element, "q"), reason);
}

/** The terms and descriptions of a `dl` that lists a call's arguments. @param {Record<string, unknown>} toolInput */
export function argumentRows(toolInput) {
  return Object.entries(toolInput).flatMap(argument);
}

/** @param {[string, unknown]} argument */
function argument([name, value]) {
  const text = typeof value === "string" ? value : JSON.stringify(value, null, 2);
  return [
    Object.assign(document.createElement("dt"), { textContent: visible(name) }),
    Object.assign(document.createElement("dd"), { textContent: visible(text) }),
  ];
}

/** Characters that reorder text would let a call look like another when it is approved. @param {string} text */
export function visible(text) {
  return text.replace(/\p{Bidi_Control}/gu, (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** @param {Owner} owner @param {ToolEntry} entry */
function approval(owner, { toolCallId, reason: warning = "" }) {
  const form = clone("approval", { ".warning": visible(warning) });
  const reason = findAs(form, "input", HTMLInputElement);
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
function question(owner, { toolCallId, question = "", options = [], multiple }) {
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
  form.onsubmit = (event) => {
    event.preventDefault();
    const given = [...boxes.filter((box) => box.checked), own].map(({ value }) => value.trim()).filter(Boolean);
    if (given.length) owner.answer(toolCallId, multiple ? given : given[0]);
    else own.focus();
  };
  return form;
}
