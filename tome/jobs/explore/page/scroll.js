// Stores the scroll position of each history entry. The browser's own restoration runs before a view has its data.

history.scrollRestoration = "manual";

let displayedEntryKey = null;

export function saveScrollPosition() {
  if (displayedEntryKey) sessionStorage.setItem(displayedEntryKey, scrollY);
}

/** Scrolls to the saved position of the current history entry, or to `defaultPosition` if the entry is new. */
export function restoreScrollPosition(defaultPosition) {
  if (!history.state) history.replaceState(`scroll-${Math.random()}`, "");
  displayedEntryKey = history.state;
  scrollTo(0, Number(sessionStorage.getItem(displayedEntryKey) ?? defaultPosition));
}

addEventListener("pagehide", saveScrollPosition);
