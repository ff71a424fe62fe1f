// The class behind useChat, with a plain object for its state.
import {
  AbstractChat,
  DefaultChatTransport,
  lastAssistantMessageIsCompleteWithApprovalResponses,
  validateUIMessages,
} from "ai";
import { serve } from "./serve.js";

let chat, data, finishReason;

const view = () => ({ messages: chat.messages, error: chat.error?.message ?? null, data, finishReason });

async function settled(action) {
  await action;
  await validateUIMessages({ messages: chat.messages });
  return view();
}

await serve({
  open(api, id, messages = []) {
    data = [];
    chat = new (class extends AbstractChat {})({
      id,
      transport: new DefaultChatTransport({ api, headers: { Authorization: "Bearer ada" } }),
      onData: (part) => data.push(part),
      onFinish: (end) => (finishReason = end.finishReason),
      onToolCall() {
        throw new Error("The client was asked to run a tool.");
      },
      state: {
        status: "ready",
        messages,
        snapshot: structuredClone.bind(globalThis),
        pushMessage(message) {
          this.messages = [...this.messages, structuredClone(message)];
        },
        replaceMessage(index, message) {
          this.messages = this.messages.with(index, structuredClone(message));
        },
      },
    });
  },
  view,
  send: (message, body) => settled(chat.sendMessage(message, { body })),
  regenerate: () => settled(chat.regenerate()),
  resume: () => settled(chat.resumeStream()),
  leave: () => chat.stop(),
  async respond(...responses) {
    for (const response of responses) await chat.addToolApprovalResponse(response);
    const wouldSend = lastAssistantMessageIsCompleteWithApprovalResponses(chat);
    return { ...(await settled(chat.sendMessage())), wouldSend };
  },
});
