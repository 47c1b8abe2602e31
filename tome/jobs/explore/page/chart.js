// A line chart by step, whose cursor follows the mouse, a touch or the arrow keys.

import { createHtml, createSvg, formatNumber } from "./dom.js";

const [WIDTH, HEIGHT] = [340, 170];
const [LEFT, RIGHT, TOP, BOTTOM] = [46, WIDTH - 14, 8, HEIGHT - 22];
const MAX_MARKER_COUNT = 30; // a curve with at most this many points gets a marker on each
const [FIRST_HUE, GOLDEN_ANGLE] = [262, 137.5]; // degrees; consecutive runs get distant hues
const KEY_OFFSETS = new Map(
  Object.entries({
    ArrowLeft: -1,
    ArrowDown: -1,
    ArrowRight: 1,
    ArrowUp: 1,
    PageDown: -10,
    PageUp: 10,
    Home: -Infinity,
    End: Infinity,
  }),
);

/** Gives `element` the color of run `index`. If that is undefined, the style sheet colors it by split. */
export function colorByIndex(element, index) {
  if (index === undefined) return element;
  element.classList.add("run");
  element.style.setProperty("--hue", FIRST_HUE + index * GOLDEN_ANGLE);
  return element;
}

function formatCompact(value) {
  if (value === null) return "not finite";
  if (value !== 0 && Math.abs(value) < 1e-3) return Number(value.toPrecision(3)).toExponential();
  return value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 4 });
}

/** Returns round `ticks` that enclose `values`, and `toPixel`, which maps them onto `startPixel` to `endPixel`. */
function createAxis(values, startPixel, endPixel) {
  let [min, max] = values.length > 0 ? [Math.min(...values), Math.max(...values)] : [0, 1];
  if (max - min <= 1e-6 * Math.abs(max)) [min, max] = [Math.min(min, 0), Math.max(max, 0) || 1];
  const unit = 10 ** Math.floor(Math.log10((max - min) / 4));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((size) => 4 * size >= max - min) ?? 10 * unit;
  const [firstTick, lastTick] = [Math.floor(min / step + 1e-9), Math.ceil(max / step - 1e-9)];
  const ticks = Array.from({ length: lastTick - firstTick + 1 }, (_, index) => (firstTick + index) * step);
  const toPixel = (value) =>
    startPixel + ((value / step - firstTick) / (lastTick - firstTick)) * (endPixel - startPixel);
  return { ticks, toPixel };
}

function renderCurve({ split, points, colorIndex }, x, y) {
  const finitePoints = points.filter(([, value]) => value !== null);
  const segments = points.map(([step, value], index) => {
    if (value === null) return "";
    return `${index === 0 || points[index - 1][1] === null ? "M" : "L"}${x.toPixel(step)},${y.toPixel(value)}`;
  });
  const renderMarker = ([step, value]) => createSvg("circle", { cx: x.toPixel(step), cy: y.toPixel(value), r: 2 });
  const markers = finitePoints.length <= MAX_MARKER_COUNT && finitePoints.map(renderMarker);
  const path = createSvg("path", { d: segments.join("") });
  return colorByIndex(createSvg("g", { "data-split": split }, path, markers), colorIndex);
}

/** Formats the latest of `points` at `cursorStep`, with its own steps unless it was logged at exactly that step. */
function formatReading(points, cursorStep) {
  const point = points.findLast(([, , firstStep]) => firstStep <= cursorStep);
  if (!point) return "not logged yet";
  const [step, value, firstStep, lastStep] = point;
  const text = formatCompact(value);
  if (firstStep < lastStep) return `${text} (mean of steps ${formatNumber(firstStep)}–${formatNumber(lastStep)})`;
  return step === cursorStep ? text : `${text} (at step ${formatNumber(step)})`;
}

/** Renders `series`, each with a `label`, a `split`, `points` in step order, and optionally a `colorIndex`. */
export function renderChart(title, series) {
  const points = series.flatMap(({ points }) => points);
  const steps = [...new Set(points.map(([step]) => step))].sort((a, b) => a - b);
  const values = points.map(([, value]) => value).filter((value) => value !== null);
  const x = createAxis([0, ...steps], LEFT, RIGHT);
  const y = createAxis(values, BOTTOM, TOP);
  const cursor = createSvg("line", { class: "cursor", y1: TOP, y2: BOTTOM });
  const slider = { role: "slider", tabindex: 0, "aria-valuemin": steps[0], "aria-valuemax": steps.at(-1) };
  const plot = createSvg(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, "aria-label": `${title} by step`, ...slider },
    y.ticks.map((tick) => [
      createSvg("line", { x1: LEFT, x2: RIGHT, y1: y.toPixel(tick), y2: y.toPixel(tick) }),
      createSvg("text", { x: LEFT - 6, y: y.toPixel(tick) + 3, "text-anchor": "end" }, formatCompact(tick)),
    ]),
    x.ticks.map((tick) =>
      createSvg("text", { x: x.toPixel(tick), y: HEIGHT - 6, "text-anchor": "middle" }, formatCompact(tick)),
    ),
    cursor,
    series.map((item) => renderCurve(item, x, y)),
  );
  const [stepLabel, legend] = [createHtml("span", { class: "step" }), createHtml("ul", { class: "legend" })];

  let cursorIndex;
  const moveCursor = (index) => {
    cursorIndex = Math.max(0, Math.min(index, steps.length - 1));
    const step = steps[cursorIndex];
    for (const attribute of ["x1", "x2"]) cursor.setAttribute(attribute, x.toPixel(step));
    const entries = series.map(({ label, split, points, colorIndex }) => {
      const reading = createHtml("span", {}, formatReading(points, step));
      const name = createHtml("span", { title: label }, createHtml("bdi", {}, label));
      return colorByIndex(createHtml("li", { "data-split": split }, name, " ", reading), colorIndex);
    });
    stepLabel.textContent = `step ${formatNumber(step)}`;
    legend.replaceChildren(...entries);
    plot.ariaValueNow = step;
    plot.ariaValueText = [stepLabel, ...entries].map((element) => element.textContent).join("; ");
  };
  plot.onpointerdown = plot.onpointermove = ({ clientX }) => {
    const { left, width } = plot.getBoundingClientRect();
    const distances = steps.map((step) => Math.abs(x.toPixel(step) - ((clientX - left) * WIDTH) / width));
    moveCursor(distances.indexOf(Math.min(...distances)));
  };
  // A touch also leaves when it ends, and only then is the chart uncovered.
  plot.onpointerleave = ({ pointerType }) => pointerType === "mouse" && moveCursor(Infinity);
  plot.onkeydown = (event) => {
    if (!KEY_OFFSETS.has(event.key) || event.altKey || event.metaKey) return; // with these, an arrow means Back
    event.preventDefault();
    moveCursor(cursorIndex + KEY_OFFSETS.get(event.key));
  };
  moveCursor(Infinity);
  const caption = createHtml("figcaption", {}, createHtml("strong", {}, title), stepLabel);
  return createHtml("figure", { class: "card" }, caption, plot, legend);
}
