/** A chart of figures by day. Its coordinates are percentages, so it fits any width with no redrawing. */

/** @import { Day } from "./types.js" */
import { create, createSvg, fill } from "./elements.js";

/**
 * @typedef {{name: string, tone: string, value: (day: Day) => number | null}} Series A day without a value is null.
 * @typedef {object} Chart
 * @property {string} title
 * @property {"bars" | "lines"} shape Bars are stacked.
 * @property {Series[]} series
 * @property {(value: number) => string} format
 * @property {number} [leastStep] The grid's lines are at multiples of this. The default is 1.
 * @property {(days: Day[]) => [string, string]} total The period's one figure, and a remark on it.
 */

const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric", timeZone: "UTC" });

/** @param {Day} day */
export function dayName({ day }) {
  return DAY.format(new Date(day));
}

/** The pointer or the arrow keys choose a day, whose figures the legend then shows. @param {Chart} chart @param {Day[]} days */
export function chartView({ title, shape, series, format, total, leastStep = 1 }, days) {
  const values = days.map((day) => series.map(({ value }) => value(day)));
  const height = (/** @type {number[]} */ day) => (shape === "bars" ? day.reduce((a, b) => a + b) : Math.max(...day));
  const top = roundUp(Math.max(...values.map((day) => height(day.map(Number)))) / leastStep) * leastStep;
  const width = 100 / days.length;
  /** @type {Scale} */
  const scale = { x: (day) => `${day * width}%`, y: (value) => `${100 - (value / top) * 100}%` };

  const cursor = createSvg("rect", { class: "cursor", width: scale.x(1), height: "100%" });
  const grid = [0, top / 2, top].flatMap((value) => [
    createSvg("line", { class: "grid", x2: "100%", y1: scale.y(value), y2: scale.y(value) }),
    createSvg("text", { x: -8, y: scale.y(value), dy: "0.35em", "text-anchor": "end" }, value ? format(value) : "0"),
  ]);
  const dates = /** @type {const} */ ([[0, 0, "start"], [days.length >> 1, 0.5, "middle"], [days.length - 1, 1, "end"]]).map(
    ([day, offset, anchor]) =>
      createSvg("text", { x: scale.x(day + offset), y: "100%", dy: "1.6em", "text-anchor": anchor }, dayName(days[day])),
  );
  const marks = series.map(({ tone }, which) => createSvg("g", { class: tone }, ...(shape === "bars" ? bars : line)(values, which, scale)));
  const svg = createSvg("svg", { "aria-hidden": "true" }, cursor, ...grid, ...dates, ...marks);
  const label = `${title} by day. The left and right arrow keys read each day.`;
  const plot = create("div", { className: "plot", tabIndex: 0, role: "img", ariaLabel: label }, svg);
  const legend = create("p", { className: "legend note", ariaLive: "polite" });

  let chosen = -1;
  /** @param {number} day -1 for none. */
  function choose(day) {
    chosen = day;
    cursor.setAttribute("x", scale.x(day));
    cursor.setAttribute("visibility", day < 0 ? "hidden" : "visible");
    const keys = series.map(({ name, tone }, which) => {
      const value = values[day]?.[which];
      return create("span", `key ${tone}`, name, day >= 0 && create("b", "", value === null ? "–" : format(value)));
    });
    fill(legend, ...keys, day >= 0 && create("b", "day", dayName(days[day])));
  }
  const within = (/** @type {number} */ day) => Math.min(Math.max(day, 0), days.length - 1);
  plot.onpointermove = plot.onpointerdown = ({ clientX }) => {
    const box = svg.getBoundingClientRect();
    choose(within(Math.floor(((clientX - box.left) / box.width) * days.length)));
  };
  plot.onpointerleave = ({ pointerType }) => pointerType === "touch" || choose(-1);
  plot.onblur = () => choose(-1);
  plot.onfocus = () => chosen >= 0 || choose(days.length - 1);
  plot.onkeydown = ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) choose(within(chosen + step));
  };
  choose(-1);

  const [figure, remark] = total(days);
  const headline = create("p", "total", create("b", "", figure), " ", create("span", "note", remark));
  return create("section", { className: "chart", ariaLabel: title }, create("h2", "", title), headline, plot, legend);
}

/** @typedef {{x: (day: number) => string, y: (value: number) => string}} Scale */

/** @param {(number | null)[][]} values @param {number} which @param {Scale} scale */
function bars(values, which, { x, y }) {
  return values.map((stack, day) => {
    const [value, below] = [stack[which], stack.slice(0, which).map(Number).reduce((a, b) => a + b, 0)];
    if (!value) return null;
    const height = `${100 - parseFloat(y(value))}%`;
    return createSvg("rect", { x: x(day + 0.14), width: x(0.72), y: y(below + value), height, rx: 1.5 });
  });
}

/** A day without a value leaves a gap. @param {(number | null)[][]} values @param {number} which @param {Scale} scale */
function line(values, which, { x, y }) {
  return values.flatMap((each, day) => {
    const [value, previous] = [each[which], values[day - 1]?.[which] ?? null];
    if (value === null) return [];
    return [
      createSvg("circle", { cx: x(day + 0.5), cy: y(value), r: values.length > 31 ? 1.25 : 2.25 }),
      previous !== null && createSvg("line", { x1: x(day - 0.5), y1: y(previous), x2: x(day + 0.5), y2: y(value) }),
    ];
  });
}

/** The least round number that is at least this, and whose half is whole. @param {number} value */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(value, 1)));
  return [1, 1.2, 1.6, 2, 3, 4, 5, 6, 8, 10].map((step) => step * unit).find((top) => top >= value && top % 2 === 0) ?? value;
}
