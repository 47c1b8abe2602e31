// The Curves view: one chart per metric of a stage, with the curves of all selected runs.

import { colorByIndex, renderChart } from "./chart.js";
import { buildHref, createHtml, createNote, createOptionLink, formatCount } from "./dom.js";

const CHART_ORDER = [/^loss$/, /accuracy$/, /_loss$/, /recall$|attention$/, /(?:)/];
const RUN_SEPARATOR = "\n";

export const curvesView = {
  getSubject: () => "",

  async renderView(state, { callApi }) {
    const logs = await callApi("curves");
    if (logs.length === 0) return createNote("This run has no metrics.jsonl.");
    const stages = [...new Set(logs.filter((log) => !log.standalone).map((log) => log.stage))];
    const selectedStage = stages.includes(state.stage) ? state.stage : stages.at(-1);
    const tabs = stages.map((stage) =>
      createOptionLink(stage, buildHref("curves", { ...state, stage }), stage === selectedStage, stage),
    );

    const runs = [...new Set(logs.map((log) => log.run))];
    const hiddenRuns = new Set(runs.length > 1 ? state.hide?.split(RUN_SEPARATOR) : []);
    const visibleLogs = logs.filter(
      ({ run, stage, standalone }) => (standalone || stage === selectedStage) && !hiddenRuns.has(run),
    );
    const charts = renderCharts(visibleLogs, runs);
    const emptyMessage = runs.length > 1 ? "No selected run has logged this stage." : "This stage has logged nothing yet.";
    return [
      tabs.length > 0 && createHtml("nav", { class: "tabs", "aria-label": "Stages" }, tabs),
      runs.length > 1 && renderRunCheckboxes(runs, hiddenRuns, state),
      visibleLogs.filter((log) => log.invalid_line_count > 0).map(renderInvalidLines),
      charts.length > 0 ? createHtml("div", { class: "charts" }, charts) : createNote(emptyMessage),
    ];
  },
};

function renderCharts(logs, runs) {
  const series = logs.flatMap(({ run, metrics }) =>
    Object.entries(metrics).flatMap(([metric, splits]) =>
      Object.entries(splits).map(([split, points]) =>
        runs.length > 1
          ? { metric, split, points, label: `${run} ${split}`, colorIndex: runs.indexOf(run) }
          : { metric, split, points, label: split },
      ),
    ),
  );
  const getSortKey = (metric) => CHART_ORDER.findIndex((pattern) => pattern.test(metric));
  return [...Map.groupBy(series, ({ metric }) => metric)]
    .sort(([a], [b]) => getSortKey(a) - getSortKey(b))
    .map(([metric, metricSeries]) => renderChart(metric.replaceAll("_", " "), metricSeries));
}

function renderRunCheckboxes(runs, hiddenRuns, state) {
  const labels = runs.map((run, index) => {
    const checked = hiddenRuns.has(run) ? undefined : "";
    const checkbox = createHtml("input", { type: "checkbox", id: `run-${index}`, checked });
    checkbox.onchange = () => {
      if (checkbox.checked) hiddenRuns.delete(run);
      else hiddenRuns.add(run);
      location.hash = buildHref("curves", { ...state, hide: [...hiddenRuns].join(RUN_SEPARATOR) });
    };
    return colorByIndex(createHtml("label", {}, checkbox, run), index);
  });
  return createHtml("div", { class: "runs", role: "group", "aria-label": "Runs" }, labels);
}

function renderInvalidLines({ run, stage, standalone, invalid_line_count: count, invalid_lines: lines }) {
  const file = `${standalone ? run : `${run}/${stage}`}/metrics.jsonl`;
  const list = [...lines, ...(count > lines.length ? ["…"] : [])].join(", ");
  return createHtml("p", { class: "warning" }, `Skipped ${formatCount(count, "invalid line")} of ${file}: ${list}`);
}
