// CopilotKit's own chat, as the example of docs/clients/ag-ui.md sets it up.
import { createRoot } from "react-dom/client";
import { Assistant } from "./copilotkit.jsx";

createRoot(document.querySelector("main")).render(
  <Assistant url={new URLSearchParams(location.search).get("url")} token="ada" />,
);
