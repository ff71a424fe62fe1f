/** The choice of an agent for a new chat, and the name of the open chat's. */

/** @import { HalClient } from "./hal-client.js" */
import { find, findAs, setText } from "./dom.js";

/** @param {HalClient} client */
export function showAgents({ agent, agents, entries }) {
  const picker = findAs(document, "#picker select", HTMLSelectElement);
  const names = ["default", ...Object.keys(agents)];
  const chosen = names.includes(picker.value) ? picker.value : "default";
  if (String([...picker.options].map(({ value }) => value)) !== String(names)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  const describe = () => setText(find(document, "#picker .note"), agents[picker.value] ?? "");
  picker.onchange = describe;
  describe();
  find(document, "#picker").hidden = names.length === 1;

  const label = find(document, "#agent");
  label.hidden = !entries.length || (names.length === 1 && agent === "default");
  setText(label, agent);
}

/** Nothing unless the picker is showing. */
export function chosenAgent() {
  const picker = findAs(document, "#picker select", HTMLSelectElement);
  return picker.closest("[hidden]") ? undefined : picker.value;
}
