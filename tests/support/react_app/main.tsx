/** Lets a test show the documented chat with any props. Chat.tsx is taken from docs/clients/react.md. */

import { type ComponentProps, StrictMode } from "react";
import { createRoot } from "react-dom/client";
import { Chat } from "./Chat";

const root = createRoot(document.getElementById("root")!);

Object.assign(window, {
  show: (props: ComponentProps<typeof Chat> | null) => root.render(<StrictMode>{props && <Chat {...props} />}</StrictMode>),
});
