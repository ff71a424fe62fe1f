// Node with ws and openai: one frame for each token.
import OpenAI from "openai";
import { WebSocketServer } from "ws";

const openai = new OpenAI({ baseURL: `${process.env.MODEL_URL}/v1` });
const server = new WebSocketServer({ host: "127.0.0.1", port: Number(process.env.PORT), backlog: 2048 });

server.on("connection", (socket) => {
  const send = (frame) => socket.send(JSON.stringify(frame));
  send({ type: "connected" });
  socket.on("message", async (data) => {
    const messages = [
      { role: "system", content: "You are a helpful assistant." },
      { role: "user", content: JSON.parse(data).content },
    ];
    for await (const chunk of await openai.chat.completions.create({ model: "bench", messages, stream: true })) {
      const delta = chunk.choices[0]?.delta.content;
      if (delta) send({ type: "entry_delta", index: 1, delta });
    }
    send({ type: "stream_end" });
  });
});
