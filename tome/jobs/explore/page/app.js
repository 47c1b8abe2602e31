// Renders the view that the URL fragment selects. No state is cached between views, so none can show a removed row.

import { fetchJson, renderTokenForm, UnauthorizedError } from "./api.js";
import { askView } from "./ask.js";
import { curvesView } from "./curves.js";
import { buildHref, createHtml, formatCount, formatNumber } from "./dom.js";
import { entitySearchView, entityView, formatEntityCount } from "./entities.js";
import { restoreScrollPosition, saveScrollPosition } from "./scroll.js";

const VIEWS = new Map(
  Object.entries({ ask: askView, entities: entitySearchView, entity: entityView, curves: curvesView }),
);
const [form, input, output] = ["search", "text", "view"].map((id) => document.getElementById(id));

let renderController = new AbortController();
let displayedSubject = null;

function parseRoute() {
  const [name, ...query] = location.hash.slice(1).split("?");
  return { name: VIEWS.has(name) ? name : "ask", state: Object.fromEntries(new URLSearchParams(query.join("?"))) };
}

function renderLayout(name, state) {
  for (const link of document.querySelectorAll("[data-views]")) {
    link.ariaCurrent = link.dataset.views.split(" ").includes(name) ? "page" : null;
  }
  document.title = `${state.q ?? state.name ?? state.search ?? name} · tome`;
  const { field } = VIEWS.get(name);
  form.hidden = !field;
  if (!field) return;
  input.value = state[field.name] ?? "";
  input.placeholder = input.ariaLabel = field.label;
  form.querySelector("button").textContent = field.action;
  if (Object.keys(state).length === 0) input.focus({ preventScroll: true });
}

/** `summary` is null if the server has loaded no model, and serves only curves. */
function renderSummary(summary) {
  document.querySelector("header nav").hidden = !summary;
  if (!summary) return;
  const { model, step, rows: rowCount, entities: entityCount } = summary;
  const fields = [model, `step ${formatNumber(step)}`, formatCount(rowCount, "row"), formatEntityCount(entityCount)];
  document.getElementById("summary").textContent = fields.join(" · ");
}

async function renderPage() {
  renderController.abort();
  const { signal } = (renderController = new AbortController());
  const { name, state } = parseRoute();
  renderLayout(name, state);
  output.ariaBusy = "true";

  const callApi = (endpoint, query = {}) => fetchJson(endpoint, query, signal);
  const summary = callApi("summary");
  const rendering = VIEWS.get(name).renderView(state, { callApi, summary });
  const content = await Promise.all([rendering, summary.then(renderSummary)]).then(
    ([elements]) => elements,
    (error) => [
      createHtml("p", { class: "warning", role: "alert" }, error.message),
      ...(error instanceof UnauthorizedError ? [renderTokenForm(renderPage)] : []),
    ],
  );
  const isCurvesOnly = (await summary.catch(() => undefined)) === null;
  if (signal.aborted) return;
  if (isCurvesOnly && name !== "curves") return location.replace("#curves");

  // A link that retains the subject, such as "More rows", updates the view in place.
  const subject = `${name}:${VIEWS.get(name).getSubject(state)}`;
  const isUpdate = subject === displayedSubject;
  const [focusedId, scrollPosition] = [document.activeElement.id, scrollY];
  saveScrollPosition();
  output.replaceChildren(...[content].flat(2).filter(Boolean));
  output.ariaBusy = "false";
  displayedSubject = subject;
  if (focusedId) (document.getElementById(focusedId) ?? output).focus({ preventScroll: true });
  restoreScrollPosition(isUpdate ? scrollPosition : 0);
}

form.onsubmit = (event) => {
  event.preventDefault();
  const { field } = VIEWS.get(parseRoute().name);
  const href = buildHref(field.view, { [field.name]: input.value.trim() });
  if (href === location.hash) renderPage();
  else location.hash = href;
};

addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement || form.hidden) return;
  event.preventDefault();
  input.focus();
  input.select();
});
addEventListener("hashchange", renderPage);
addEventListener("pageshow", renderPage); // fires on load, and on restore from the back/forward cache
