/** Keeps the newest text in view for as long as the reader stays at the bottom. */

const NEAR_PIXELS = 32;

/**
 * @param {HTMLElement} scroller @param {HTMLElement} button Shown while the reader is further up.
 * @param {() => Element | null | undefined} [pinned] An element that newer text must not push out of view.
 * @returns {() => void} Goes to the bottom and follows again.
 */
export function follow(scroller, button, pinned) {
  let isFollowing = true;
  let top = 0;
  /** @type {Element | null | undefined} The pinned element that the reader has scrolled past. */
  let passed;

  /** @param {boolean} value */
  const setFollowing = (value) => {
    isFollowing = button.hidden = value;
    scroller.style.overflowAnchor = value ? "none" : "auto";
  };
  const toBottom = () => {
    setFollowing(true);
    scroller.scrollTop = scroller.scrollHeight;
    const element = pinned?.();
    if (element && element !== passed && element.checkVisibility()) {
      const [box, view] = [element.getBoundingClientRect(), scroller.getBoundingClientRect()];
      // If it is taller than the view, its end counts, since its buttons are there.
      scroller.scrollTop -= Math.max(0, Math.min(view.top + NEAR_PIXELS - box.top, view.bottom - box.bottom));
    }
    top = scroller.scrollTop;
  };
  // By direction, since growing text also takes the bottom away from a reader who has not moved.
  const notice = () => {
    const gap = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop;
    if (scroller.scrollTop > top + 1) passed = pinned?.();
    if (gap <= 1 || (scroller.scrollTop > top && gap < NEAR_PIXELS)) setFollowing(true);
    else if (scroller.scrollTop < top) setFollowing(false);
    top = scroller.scrollTop;
  };

  scroller.onscroll = notice;
  button.onclick = toBottom;
  const resized = new ResizeObserver(() => {
    notice();
    if (isFollowing) toBottom();
  });
  for (const element of [scroller, ...scroller.children]) resized.observe(element);
  return toBottom;
}
