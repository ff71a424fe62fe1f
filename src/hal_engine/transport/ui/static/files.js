/** The files of a message, or those that a tool handed over. An image opens in a viewer, and any other file is saved. */

/** @import { Attachment } from "./hal-client.js" */
/** @import { Host } from "./entries.js" */
import { clone, find } from "./dom.js";
import { t } from "./look.js";

/** @typedef {Attachment & {child?: string}} ShownFile `child` is the session that has it, if not the host's own. */

/**
 * Leaves the same files alone, so that no image is fetched twice.
 * @param {HTMLElement} element @param {Host} host @param {ShownFile[]} files
 */
export function showFiles(element, host, files) {
  const ids = files.map(({ id }) => id).join();
  if (element.dataset.ids === ids) return;
  element.dataset.ids = ids;
  element.replaceChildren(...files.map((file) => fileButton(host, file)));
}

/** @param {Host} host @param {ShownFile} file */
function fileButton(host, { id, name, mediaType, child = host.child }) {
  const button = clone("file", { span: name });
  const preview = async () => {
    const blob = await host.file(id, child);
    button.replaceChildren(await imageOf(blob, name));
    button.title = t("enlarge", { name });
    button.onclick = () => view(button, blob, name).catch(host.report);
  };
  button.title = t("save_file", { name });
  button.onclick = () => host.file(id, child).then((blob) => saveFile(blob, name), host.report);
  if (mediaType.startsWith("image/")) preview().catch(() => {}); // Its name stands in for it.
  return button;
}

/** An SVG is only ever shown in an `img`, where its scripts do not run. @param {Blob} blob @param {string} name */
async function imageOf(blob, name) {
  const image = Object.assign(new Image(), { src: URL.createObjectURL(blob), alt: name });
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  // An SVG may have no size of its own, so the styles give it one.
  image.classList.toggle("scalable", blob.type.startsWith("image/svg"));
  return image;
}

/** @param {HTMLElement} opener @param {Blob} blob @param {string} name */
async function view(opener, blob, name) {
  const dialog = /** @type {HTMLDialogElement} */ (clone("viewer", { h2: name }));
  const zoom = find(dialog, ".zoom");
  dialog.ariaLabel = name;
  find(dialog, ".picture").append(await imageOf(blob, name));
  find(dialog, ".save").onclick = () => saveFile(blob, name);
  zoom.onclick = () => (zoom.ariaPressed = String(zoom.ariaPressed !== "true"));
  dialog.onclose = () => dialog.remove();
  (opener.closest(".hal") ?? document.body).appendChild(dialog).showModal();
}

/** @param {Blob} blob @param {string} name */
export function saveFile(blob, name) {
  // As plain bytes, an SVG cannot run its scripts on this origin if the browser opens it.
  const href = URL.createObjectURL(new Blob([blob], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
