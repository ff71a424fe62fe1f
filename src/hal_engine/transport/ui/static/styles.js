/** Adds a style sheet to a page, or to the shadow root of a widget. */

/** @param {Node} root @param {URL} address @returns {Promise<unknown>} It settles when the styles apply. */
export async function addStyles(root, address) {
  if (root instanceof ShadowRoot) return root.adoptedStyleSheets.push(await shadowSheet(address));
  const link = Object.assign(document.createElement("link"), { rel: "stylesheet", href: address });
  await new Promise((resolve, reject) => {
    link.onload = resolve;
    link.onerror = (error) => {
      link.remove();
      reject(error);
    };
    document.head.append(link);
  });
}

/**
 * Two things cross a shadow root, so they are rewritten. A `rem` is the host page's font size, and becomes the
 * browser's. A custom property would reach the host's own cards, and gets the prefix `hal-`.
 * @param {URL} address
 */
export async function shadowSheet(address) {
  const response = await fetch(address);
  if (!response.ok) throw new Error(`${address} answered ${response.status}.`);
  const pixels = defaultFontSize();
  const css = (await response.text())
    .replace(/(\d*\.?\d+)rem\b/g, (_, rems) => `${rems * pixels}px`)
    .replace(/(?<![\w-])--(?!hal-)(?=[a-z])/g, "--hal-");
  return new CSSStyleSheet().replace(css);
}

function defaultFontSize() {
  const probe = document.documentElement.appendChild(document.createElement("hal-probe"));
  probe.style.setProperty("font", "medium serif", "important");
  const pixels = parseFloat(getComputedStyle(probe).fontSize);
  probe.remove();
  return pixels;
}
