// AG-UI's own client, which checks the shape and the order of every event.
import { randomUUID } from "node:crypto";
import { HttpAgent } from "@ag-ui/client";
import { load, serve } from "./serve.js";

let agent, status, tools;

async function run(resume, forwardedProps) {
  const events = [];
  let error = null;
  await agent
    .runAgent({ resume, forwardedProps, tools }, { onEvent: ({ event }) => void events.push(event) })
    .catch((cause) => (error = cause.payload ?? cause.message));
  return { messages: agent.messages, interrupts: agent.pendingInterrupts, events, error };
}

await serve({
  open(url, threadId, initialMessages = [], token = "ada") {
    agent = new HttpAgent({ url, threadId, initialMessages, headers: { Authorization: `Bearer ${token}` } });
  },
  async follow(source, url, threadId, token) {
    const { HalAgent } = await load(source);
    agent = new HalAgent({ url, threadId, headers: { Authorization: `Bearer ${token}` } });
    agent.follow((latest) => (status = latest));
  },
  view: () => ({ messages: agent.messages, interrupts: agent.pendingInterrupts, isRunning: agent.isRunning, ...status }),
  replace: (messages) => agent.setMessages(messages),
  run,
  offer: (given) => void (tools = given),
  output(...results) {
    agent.addMessages(results.map((result) => ({ id: randomUUID(), role: "tool", ...result })));
    return run();
  },
  send(content, resume, forwardedProps) {
    agent.addMessage({ id: randomUUID(), role: "user", content });
    return run(resume ?? undefined, forwardedProps);
  },
  leave: () => agent.abortRun(),
});
