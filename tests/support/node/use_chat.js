// Renders a component that calls the hook from the docs, with React and the real useChat.
import { validateUIMessages } from "ai";
import { createElement } from "react";
import { create } from "react-test-renderer";
import { load, serve } from "./serve.js";

let chat, useHalChat, root, toRun;

function Chat({ api, id, token }) {
  chat = useHalChat(api, id, token, { onToolCall: ({ toolCall }) => void (toRun = toolCall) });
  return null;
}

await serve({
  async open(source, props) {
    ({ useHalChat } = await load(source));
    root = create(createElement(Chat, props));
  },
  update: (props) => root.update(createElement(Chat, props)),
  async view() {
    const { messages = [], status, heldBy = null, error } = chat ?? {};
    if (messages.length) await validateUIMessages({ messages });
    return { messages, status, heldBy, error: error?.message ?? null, toRun };
  },
  send: (text) => chat.sendMessage({ text }),
  output: (output) => chat.addToolOutput({ toolCallId: toRun.toolCallId, output }),
  respond: (response) => chat.addToolApprovalResponse(response),
});
