// The Ask view: the answers to a question, and for TOME the memory rows that each of its mentions retrieved.

import { buildHref, createBar, createHtml, createNote, createOptionLink, formatCount, formatPercent } from "./dom.js";
import { createEntityLink, createSlicer, renderRows } from "./passages.js";
import { renderSpanReply } from "./spans.js";

const DEFAULT_ROW_COUNT = 10;
const MAX_ROW_COUNT = 200; // the server's limit
const MIN_EXPANDED_PROBABILITY = 0.01; // the evidence of a less probable answer is collapsed

export const askView = {
  field: { name: "q", label: "A question", action: "Ask", view: "ask" },
  getSubject: ({ q }) => q,

  async renderView(state, { callApi, summary }) {
    const { examples, inspectable, cloze } = await summary;
    if (!state.q) return renderWelcome(examples, inspectable, cloze);
    if (!inspectable) return renderSpanReply(await callApi("ask", { question: state.q }));
    const inspection = await callApi("inspect", { q: state.q, rows: state.rows ?? DEFAULT_ROW_COUNT });
    const columns = [renderAnswers(inspection), renderRetrievals(inspection, state)];
    return createHtml("div", { class: "columns" }, columns);
  },
};

function renderWelcome(examples, inspectable, cloze) {
  const usage = cloze ? "Write a sentence with ___ for a blank." : "Ask a question.";
  const links = examples.map((q) => createHtml("li", {}, createHtml("a", { href: buildHref("ask", { q }) }, q)));
  return createHtml(
    "section",
    { class: "welcome" },
    createHtml("h1", {}, "See what the model reads"),
    createNote(
      inspectable
        ? `${usage} Each mention in your text looks up passages in the memory, and so does the answer.`
        : "Each answer is a span of a document, shown in the sentence that states it.",
    ),
    links.length > 0 && [createHtml("h2", {}, "Try one"), createHtml("ul", { class: "examples" }, links)],
  );
}

function renderAnswer({ entity, probability, evidence }, rank) {
  const percentage = createHtml("span", { class: "probability" }, formatPercent(probability));
  const open = rank === 0 || probability >= MIN_EXPANDED_PROBABILITY ? "" : undefined;
  const evidenceSummary = createHtml("summary", {}, formatCount(evidence.length, "passage"));
  return createHtml(
    "li",
    { class: "card" },
    createHtml("h3", {}, createEntityLink(entity), percentage),
    createBar(probability),
    createHtml("details", { open }, evidenceSummary, renderRows(evidence)),
  );
}

function renderAnswers({ reply, dropped_mentions: dropped }) {
  const hasNames = reply.mentions.length + dropped.length > 0;
  const items = reply.answers.map(renderAnswer);
  const warning = "The text names no entity that the memory knows, so these are guesses.";
  return createHtml(
    "section",
    { id: "answers" },
    createHtml("h2", {}, "Answers"),
    items.length > 0 && !hasNames && createHtml("p", { class: "warning" }, warning),
    items.length > 0 ? createHtml("ol", { class: "answers" }, items) : createNote("The memory has no rows."),
  );
}

function renderRetrievals({ reply, mentions, final, dropped_mentions: dropped, mention_budget: budget }, state) {
  const selected = mentions[Number(state.mention)] ?? mentions[0];
  const lookups = new Map(selected.layers.map((lookup, index) => [String(index + 1), lookup]));
  if (selected.entity === null) lookups.set("final", final);
  const layer = lookups.has(state.layer) ? state.layer : "1";
  const buildStateHref = (update) => buildHref("ask", { ...state, ...update });

  const tabs = [...lookups.keys()].map((key) => {
    const label = key === "final" ? "Final retrieval" : `Memory layer ${key}`;
    return createOptionLink(`layer-${key}`, buildStateHref({ layer: key }), key === layer, label);
  });
  const subject =
    selected.entity === null ? ["The answer slot"] : ["This mention of ", createEntityLink(selected.entity)];
  return createHtml(
    "section",
    { id: "retrievals" },
    createHtml("h2", {}, "What each mention read"),
    createHtml(
      "div",
      { class: "card" },
      renderQuestion(reply.question, mentions, dropped, selected, buildStateHref),
      dropped.length > 0 && renderDroppedMentions(dropped, budget),
      createHtml("nav", { class: "tabs", "aria-label": "Searches" }, tabs),
      renderLookup(lookups.get(layer), subject, buildStateHref),
    ),
  );
}

/** Renders `text` with each of `mentions` replaced by a link that selects it, and each of `dropped` underlined. */
function renderQuestion(text, mentions, dropped, selected, buildStateHref) {
  const sliceText = createSlicer(text);
  const renderMention = (mention) => {
    const index = mentions.indexOf(mention);
    const label = mention.entity === null ? "answer" : sliceText(mention.start, mention.end);
    if (index < 0) return createHtml("span", { class: "dropped" }, label);
    const link = createOptionLink(`mention-${index}`, buildStateHref({ mention: index }), mention === selected, label);
    link.classList.toggle("slot", mention.entity === null);
    return link;
  };
  const children = [];
  let offset = 0;
  for (const mention of [...mentions, ...dropped].sort((a, b) => a.start - b.start)) {
    children.push(sliceText(offset, mention.start), mention.start === mention.end && " ", renderMention(mention));
    offset = mention.end;
  }
  return createHtml("p", { class: "question", dir: "auto" }, children, sliceText(offset));
}

function renderDroppedMentions(dropped, budget) {
  return createHtml(
    "p",
    { class: "warning", id: "dropped-mentions" },
    "Read as plain text, without a lookup: ",
    dropped.map(({ entity }, index) => [index > 0 && ", ", createEntityLink(entity)]),
    `. The model was trained with Budget.mentions = ${budget}, so it marks the answer and at most `,
    `${formatCount(budget - 1, "name")}, the longest first.`,
  );
}

function renderLookup({ retrieved, rows }, subject, buildStateHref) {
  if (retrieved === 0) return createNote(subject, " had no rows to read.");
  const totalWeight = formatPercent(rows.reduce((sum, row) => sum + row.weight, 0));
  const hasMore = rows.length < Math.min(retrieved, MAX_ROW_COUNT);
  const href = buildStateHref({ rows: Math.min(rows.length + 2 * DEFAULT_ROW_COUNT, MAX_ROW_COUNT) });
  return [
    createNote(subject, ` retrieved ${formatCount(retrieved, "row")}; these have ${totalWeight} of the weight.`),
    renderRows(rows, { showEntity: true, showWeight: true }),
    hasMore && createHtml("a", { id: "more-rows", class: "button", href }, "More rows"),
  ];
}
