// Renders memory rows: the passage with its mention highlighted, and its source document.

import { buildHref, createBar, createHtml, formatPercent } from "./dom.js";

const CONTEXT_CHARACTERS = 130; // shown on each side of a mention until the passage is expanded

/** Returns a function that slices `text` by code point, like Python; `String.slice` counts UTF-16 code units. */
export function createSlicer(text) {
  const codePoints = Array.from(text);
  return (start, end) => codePoints.slice(start, end).join("");
}

export const createEntityLink = (name) =>
  createHtml("a", { class: "entity", href: buildHref("entity", { name }) }, name);

function renderPassage({ text, start, end }) {
  if (!text) return createHtml("p", { class: "note" }, "This row was imported without its text.");
  const sliceText = createSlicer(text);
  const mention = start < end ? createHtml("mark", {}, sliceText(start, end)) : "";
  const [prefix, suffix] = [sliceText(0, start), sliceText(end)];
  const paragraph = createHtml("p", { class: "passage", dir: "auto", tabindex: -1 });

  const createExpandButton = () => {
    const button = createHtml("button", { class: "more", "aria-label": "Show the whole passage" }, "…");
    button.onclick = () => {
      paragraph.replaceChildren(prefix, mention, suffix);
      paragraph.focus();
    };
    return button;
  };
  // Truncation drops a partial word, unless the writing system has no spaces.
  const head =
    start > CONTEXT_CHARACTERS
      ? [createExpandButton(), sliceText(start - CONTEXT_CHARACTERS, start).replace(/^\S{0,20}\s/u, "")]
      : [prefix];
  const tail =
    sliceText(end + CONTEXT_CHARACTERS) !== ""
      ? [sliceText(end, end + CONTEXT_CHARACTERS).replace(/\s\S{0,20}$/u, ""), createExpandButton()]
      : [suffix];
  paragraph.append(...head, mention, ...tail);
  return paragraph;
}

function renderRow(row, { showEntity = false, showWeight = false }) {
  const title = row.title || row.document;
  const source = [
    showEntity && [createEntityLink(row.entity), " · "],
    title !== "" && ["from ", createHtml("cite", {}, title), " · "],
  ];
  return createHtml(
    "li",
    {},
    showWeight && createHtml("div", { class: "weight" }, formatPercent(row.weight), createBar(row.weight)),
    createHtml("div", {}, renderPassage(row), createHtml("p", { class: "source" }, source, `row ${row.row}`)),
  );
}

/** Renders `rows` as a list. `options.showEntity` adds each row's entity, and `options.showWeight` its attention. */
export const renderRows = (rows, options = {}) =>
  createHtml("ol", { class: "rows" }, rows.map((row) => renderRow(row, options)));
