/** The files of a message, or those that a tool handed over. */

/** @import { Attachment } from "./hal-client.js" */
/** @import { Host } from "./entries.js" */
import { clone } from "./dom.js";

/**
 * Leaves the same files alone, so that no image is fetched twice.
 * @param {HTMLElement} element @param {Host} host @param {Attachment[]} files
 */
export function showFiles(element, host, files) {
  const ids = files.map(({ id }) => id).join();
  if (element.dataset.ids === ids) return;
  element.dataset.ids = ids;
  element.replaceChildren(...files.map((file) => fileButton(host, file)));
}

/** Saves the file when pressed, and shows it if it is an image. @param {Host} host @param {Attachment} file */
function fileButton(host, { id, name, mediaType }) {
  const button = clone("file", { span: name });
  const address = async () => URL.createObjectURL(await host.file(id));
  const save = async () => {
    const href = await address();
    Object.assign(document.createElement("a"), { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  };
  const preview = async () => {
    const image = Object.assign(new Image(), { src: await address(), alt: name });
    await image.decode().finally(() => URL.revokeObjectURL(image.src));
    button.replaceChildren(image);
  };
  button.title = `Save ${name}`;
  button.onclick = () => save().catch(host.report);
  if (mediaType.startsWith("image/")) preview().catch(() => {}); // Its name stands in for it.
  return button;
}
