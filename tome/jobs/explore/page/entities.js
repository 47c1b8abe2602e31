// The Entities views: entity search, and the paginated rows of one entity.

import { buildHref, createHtml, createNote, formatCount, formatNumber } from "./dom.js";
import { createEntityLink, renderRows } from "./passages.js";

export const formatEntityCount = (count) => formatCount(count, "entity", "entities");

const field = { name: "search", label: "Part of an entity’s name", action: "Search", view: "entities" };

/** Returns the pagers for above and below a list, or `false` for each if it has one page. */
function renderPagers(view, state, page, pageCount) {
  const renderPager = (position) => {
    const createLink = (label, targetPage) => {
      const href = targetPage >= 1 && targetPage <= pageCount ? buildHref(view, { ...state, page: targetPage }) : undefined;
      // A new page is scrolled to the top, so only the top pager retains the focus.
      return createHtml("a", { id: position === "top" ? label : undefined, class: "button", href }, label);
    };
    return createHtml(
      "nav",
      { class: "pager", "aria-label": "Pages" },
      createLink("Previous", page - 1),
      `Page ${formatNumber(page)} of ${formatNumber(pageCount)}`,
      createLink("Next", page + 1),
    );
  };
  return ["top", "bottom"].map((position) => pageCount > 1 && renderPager(position));
}

export const entitySearchView = {
  field,
  getSubject: ({ search, page }) => `${page}:${search}`,

  async renderView({ search = "", page: requestedPage = 1 }, { callApi }) {
    const { total, entities, page, pages: pageCount } = await callApi("entities", { name: search, page: requestedPage });
    const emptyMessage = search ? `No entity with rows matches “${search}”.` : "The memory has no rows.";
    if (total === 0) return createNote(emptyMessage);
    const items = entities.map(({ name, rows }) =>
      createHtml("li", {}, createEntityLink(name), createHtml("span", { class: "source" }, formatCount(rows, "row"))),
    );
    const [topPager, bottomPager] = renderPagers("entities", { search }, page, pageCount);
    return [
      createHtml("div", { class: "title" }, createHtml("h2", {}, formatEntityCount(total)), topPager),
      createHtml("ol", { class: "entities" }, items),
      bottomPager,
    ];
  },
};

export const entityView = {
  field,
  getSubject: ({ name, page }) => `${page}:${name}`,

  async renderView(state, { callApi }) {
    const query = { name: state.name ?? "", page: state.page ?? 1 };
    const { entity, page, pages: pageCount, rows } = await callApi("rows", query);
    const [topPager, bottomPager] = renderPagers("entity", { name: entity.name }, page, pageCount);
    const title = [createHtml("h1", {}, entity.name), createNote(formatCount(entity.rows, "row"))];
    return createHtml(
      "section",
      {},
      createHtml("div", { class: "title" }, title, topPager),
      createHtml("div", { class: "card" }, renderRows(rows)),
      bottomPager,
    );
  },
};
