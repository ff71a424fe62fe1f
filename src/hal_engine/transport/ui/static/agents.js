/** The choice of an agent for a new chat, and the name of the open chat's. */

/** @import { HalClient } from "./hal-client.js" */
import { find, findAs, setText } from "./dom.js";

/** @param {HTMLElement} root @param {HalClient} client */
export function showAgents(root, { agent, agents, entries }) {
  const picker = findAs(root, "#picker select", HTMLSelectElement);
  const names = ["default", ...Object.keys(agents)];
  const chosen = names.includes(picker.value) ? picker.value : "default";
  if (String([...picker.options].map(({ value }) => value)) !== String(names)) {
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  }
  const describe = () => setText(find(root, "#picker .note"), agents[picker.value] ?? "");
  picker.onchange = describe;
  describe();
  find(root, "#picker").hidden = names.length === 1;

  const label = find(root, "#agent");
  label.hidden = !entries.length || (names.length === 1 && agent === "default");
  setText(label, agent);
}

/** Nothing unless the picker is showing. @param {HTMLElement} root */
export function chosenAgent(root) {
  const picker = findAs(root, "#picker select", HTMLSelectElement);
  return picker.closest("#picker[hidden], #welcome[hidden]") ? undefined : picker.value;
}
