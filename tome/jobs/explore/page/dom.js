// DOM construction and formatting. Strings become only text nodes or attribute values, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child !== false));
  return element;
}

export const createHtml = (tag, attributes, ...children) =>
  populateElement(document.createElement(tag), attributes, children);
export const createSvg = (tag, attributes, ...children) =>
  populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);

/** Returns the URL fragment of `view`. It encodes all of `state`, so the URL can be reloaded or shared. */
export function buildHref(view, state = {}) {
  const query = new URLSearchParams(Object.entries(state).filter(([, value]) => value)).toString();
  return query ? `#${view}?${query}` : `#${view}`;
}

/** Creates one link of a mutually exclusive group. `id` restores its focus after the next render. */
export const createOptionLink = (id, href, isCurrent, ...children) =>
  createHtml("a", { id, href, "aria-current": isCurrent ? "true" : undefined }, children);

export const createNote = (...children) => createHtml("p", { class: "note" }, children);

export const formatNumber = (value) => value.toLocaleString("en");
export const formatCount = (count, singular, plural = `${singular}s`) =>
  `${formatNumber(count)} ${count === 1 ? singular : plural}`;
export const formatPercent = (fraction) =>
  fraction > 0 && fraction < 0.0005 ? "<0.1%" : `${(100 * fraction).toFixed(1)}%`;

export function createBar(fraction) {
  const fill = createHtml("span", {});
  fill.style.width = `${100 * fraction}%`;
  return createHtml("span", { class: "bar" }, fill);
}
