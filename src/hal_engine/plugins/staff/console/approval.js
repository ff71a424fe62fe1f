/** The card of a call that waits for an approver, in the inbox and in its chat. */

/** @import { Api } from "./api.js" */
/** @import { Approval, Me } from "./types.js" */
import { announce } from "../dom.js";
import { explain } from "../notice.js";
import { argumentRows, visible } from "../tool.js";
import { chatPath } from "./api.js";
import { create, dotted, fill, icon, isolated } from "./elements.js";
import { relative } from "./format.js";
import { linkToChat } from "./place.js";

/** A press this soon after a card has moved was aimed at the card that was there before. */
const SETTLE_MS = 600;

/** @param {Api} api @param {Me} me @param {Approval} approval @param {() => void} onDecided */
export function approvalCard(api, me, approval, onDecided) {
  const { sessionId, toolCallId, toolName, toolInput, user } = approval;
  const [link, facts] = [create("a", "row"), create("p", "note")];
  const problem = create("p", { className: "problem", role: "alert" });
  const reason = create("input", { ariaLabel: "Reason", placeholder: "Reason (optional)", dir: "auto" });
  const controls = create("fieldset", "", reason, create("div", "buttons", button("allow"), button("deny")));
  const obstacle = obstacleFor(me, approval);
  const element = create(
    "article",
    { className: "approval", ariaLabel: `Approval of ${toolName} for ${user.id}` },
    approval.chatId && link,
    create("p", "call", icon("tool"), create("code", "", toolName)),
    create("dl", "arguments", ...argumentRows(toolInput)),
    create("p", { className: "warning", dir: "auto" }, visible(approval.reason)),
    obstacle ? create("p", "note obstacle", obstacle) : controls,
    problem,
    facts,
  );

  /** @param {"allow" | "deny"} verdict */
  function button(verdict) {
    const [className, label] = verdict === "allow" ? ["primary", "Allow"] : ["secondary", "Deny"];
    return create("button", { className, onclick: ({ detail: clicks }) => clicks <= 1 && decide(verdict) }, label);
  }

  /** @param {"allow" | "deny"} verdict */
  async function decide(verdict) {
    if (element.ariaBusy) return;
    element.ariaBusy = "true";
    fill(problem);
    try {
      await api.post(`${chatPath(sessionId)}/decisions`, { toolCallId, verdict, reason: reason.value });
      announce(`${toolName} was ${verdict === "allow" ? "allowed" : "denied"}.`);
      onDecided();
    } catch (error) {
      element.ariaBusy = null;
      fill(problem, explain(error));
    }
  }

  /** @param {Approval} latest */
  function update({ chatId = sessionId, title, requestedAt, expiresAt }) {
    link.href = linkToChat(chatId);
    link.dataset.chat = chatId;
    fill(link, isolated(user.id, "who"), relative(requestedAt), isolated(title || "Untitled chat", "title"));
    fill(facts, ...dotted(create("span", "", "Expires ", relative(expiresAt)), !obstacle && "The customer sees the reason"));
  }
  return { element, update };
}

/**
 * Run `draw`, and keep the pointer off each card in `container` that it has put in another card's place.
 * @param {HTMLElement} container @param {() => void} draw
 */
export function withSteadyCards(container, draw) {
  const cards = () => [...container.querySelectorAll(".approval")];
  const before = cards();
  draw();
  for (const [position, card] of cards().entries()) {
    if (position >= before.length || card === before[position]) continue;
    card.classList.add("moved");
    setTimeout(() => card.classList.remove("moved"), SETTLE_MS);
  }
}

/** Why the server would refuse this person's decision, if it would. @param {Me} me @param {Approval} approval */
function obstacleFor(me, { user, approver }) {
  if (isSame(me, user)) return "This is your own chat, so someone else must decide.";
  return me.scopes.includes(approver) ? "" : `Only staff with the scope “${approver}” can decide.`;
}

/** @param {import("./types.js").Person} one @param {import("./types.js").Person} other */
export function isSame(one, other) {
  return one.id === other.id && (one.tenant ?? null) === (other.tenant ?? null);
}
