// A reader's reply: answer spans in their sentences, two-hop chains, and abstentions.

import { createBar, createHtml, createNote, formatPercent } from "./dom.js";
import { createEntityLink, renderRows } from "./passages.js";

function renderHop({ question, text, evidence }) {
  const heading = createHtml("h4", { dir: "auto" }, question, " → ", createHtml("strong", {}, text));
  return createHtml("li", {}, heading, renderRows([evidence]));
}

function renderAnswer({ text, entity, probability, evidence, chain }) {
  const percentage = createHtml("span", { class: "probability" }, formatPercent(probability));
  return createHtml(
    "li",
    { class: "card" },
    createHtml("h3", {}, createHtml("span", { dir: "auto" }, text), percentage),
    createBar(probability),
    chain.length > 0
      ? createHtml("ol", { class: "chain", "aria-label": "Hops" }, chain.map(renderHop))
      : renderRows(evidence),
    Boolean(entity) && createHtml("p", { class: "source" }, "Entity: ", createEntityLink(entity)),
  );
}

export function renderSpanReply({ answers, mentions }) {
  const links = mentions.map((name, index) => [index > 0 && ", ", createEntityLink(name)]);
  return createHtml(
    "section",
    { id: "answers", class: "spans" },
    createHtml("h2", {}, "Answers"),
    answers.length > 0
      ? createHtml("ol", { class: "answers" }, answers.map(renderAnswer))
      : createHtml("p", { class: "warning", role: "status" }, "No answer found in the documents."),
    links.length > 0 && createNote("The question mentions ", links, "."),
  );
}
