/** How the assistant has done, day by day. */

/** @import { Api } from "./api.js" */
/** @import { Chart } from "./chart.js" */
/** @import { Place } from "./place.js" */
/** @import { Day, ModelTotals } from "./types.js" */
import { find } from "../dom.js";
import { chartView, dayName } from "./chart.js";
import { create } from "./elements.js";
import { compact, counted, dollars, duration, modelName } from "./format.js";
import { Loader } from "./loader.js";
import { linkTo } from "./place.js";

const PERIODS = ["7", "30", "90"];
const DEFAULT_PERIOD = "30";

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Turns",
    shape: "bars",
    format: compact,
    series: [{ name: "Turns", tone: "accent", value: (day) => day.turns }],
    total: (days) => [compact(sum(days, "turns")), `in ${days.length} days`],
  },
  {
    title: "Failures",
    shape: "bars",
    format: compact,
    series: [{ name: "Failed turns", tone: "bad", value: (day) => day.failures }],
    total: (days) => [compact(sum(days, "failures")), `${share(sum(days, "failures"), sum(days, "turns"))} of turns`],
  },
  {
    title: "Time to first token",
    shape: "lines",
    format: duration,
    series: [
      { name: "Median", tone: "accent", value: (day) => day.firstTokenMs?.p50 ?? null },
      { name: "95th percentile", tone: "warn", value: (day) => day.firstTokenMs?.p95 ?? null },
    ],
    total(days) {
      const last = days.findLast((day) => day.firstTokenMs);
      return last?.firstTokenMs ? [duration(last.firstTokenMs.p50), `median on ${dayName(last)}`] : ["–", "no answers"];
    },
  },
  {
    title: "Ratings",
    shape: "bars",
    format: compact,
    series: [
      { name: "Down", tone: "bad", value: (day) => day.down },
      { name: "Up", tone: "good", value: (day) => day.up },
    ],
    total(days) {
      const [good, all] = [sum(days, "up"), sum(days, "up") + sum(days, "down")];
      return all ? [share(good, all), `up, of ${counted(all, "rating")}`] : ["–", "no ratings"];
    },
  },
  {
    title: "Tokens",
    shape: "bars",
    format: compact,
    series: [
      { name: "Input", tone: "accent", value: (day) => day.inputTokens },
      { name: "Output", tone: "warn", value: (day) => day.outputTokens },
    ],
    total(days) {
      const [input, output] = [sum(days, "inputTokens"), sum(days, "outputTokens")];
      return [compact(input + output), `${compact(input)} in, ${compact(output)} out`];
    },
  },
  {
    title: "Cost",
    shape: "bars",
    format: dollars,
    leastStep: 0.0001,
    series: [{ name: "Cost in US dollars", tone: "accent", value: (day) => day.cost }],
    total(days) {
      const [cost, turns, unpriced] = [sum(days, "cost"), sum(days, "turns"), sum(days, "unpricedTokens")];
      if (unpriced) return [cost ? dollars(cost) : "–", `${compact(unpriced)} tokens have no known price`];
      return [dollars(cost), turns ? `${dollars(cost / turns)} a turn` : ""];
    },
  },
];

/** @type {Record<string, (model: ModelTotals) => string>} */
const MODEL_COLUMNS = {
  Calls: ({ calls }) => compact(calls),
  "Rated up": ({ up, down }) => (up + down ? `${share(up, up + down)} of ${compact(up + down)}` : "–"),
  "Tokens in": ({ inputTokens }) => compact(inputTokens),
  "Tokens out": ({ outputTokens }) => compact(outputTokens),
  Cost: ({ cost, unpricedTokens }) => (!unpricedTokens ? dollars(cost) : cost ? `over ${dollars(cost)}` : "–"),
  "Cost a call": ({ cost, calls, unpricedTokens }) => (calls && !unpricedTokens ? dollars(cost / calls) : "–"),
};

export class Overview {
  element = find(document, "#overview");
  #loader = new Loader(find(this.element, ".state"));
  #periods = PERIODS.map((days) => create("a", { href: linkTo({ view: "overview", days }) }, `${days} days`));
  /** The figures that are showing, as JSON. */
  #drawn = "";
  #api;

  /** @param {Api} api */
  constructor(api) {
    this.#api = api;
    find(document, "#periods").replaceChildren(...this.#periods);
  }

  /** @param {Place | null} place Null while another view is showing. */
  show(place) {
    this.element.hidden = !place;
    if (!place) return this.#loader.stop();
    const period = PERIODS.find((days) => days === place.days) ?? DEFAULT_PERIOD;
    this.#periods.forEach((link, index) => (link.ariaCurrent = PERIODS[index] === period ? "true" : null));
    this.#draw([], []);
    this.#loader.start(async (signal) => {
      /** @type {{days: Day[], models: ModelTotals[]}} */
      const { days, models } = await this.#api.get("overview", { days: period }, signal);
      const isEmpty = days.every(({ turns, up, down }) => !turns && !up && !down);
      this.#draw(isEmpty ? [] : days, isEmpty ? [] : models);
      if (isEmpty) return `There were no turns in the last ${period} days.`;
    });
  }

  refresh() {
    // Drawing again would take the focus from someone who is reading a chart by keyboard.
    if (!find(document, "#charts").contains(document.activeElement)) this.#loader.refresh();
  }

  /** @param {Day[]} days @param {ModelTotals[]} models */
  #draw(days, models) {
    const json = JSON.stringify([days, models]);
    if (json === this.#drawn) return;
    this.#drawn = json;
    find(document, "#models").hidden = !models.length;
    find(document, "#models .table").replaceChildren(tableOfModels(models));
    find(document, "#charts").replaceChildren(...(days.length ? CHARTS.map((chart) => chartView(chart, days)) : []));
    find(document, "#figures").hidden = !days.length;
    find(document, "#figures .table").replaceChildren(tableOfDays(days));
  }
}

/** @param {Day[]} days */
function tableOfDays(days) {
  const columns = CHARTS.flatMap(({ title, series, format }) =>
    series.map(({ name, value }) => ({ name: series.length > 1 ? `${title}: ${name.toLowerCase()}` : name, value, format })),
  );
  /** @param {Day} day */
  const figures = (day) =>
    columns.map(({ value, format }) => {
      const figure = value(day);
      return figure === null ? "–" : format(figure);
    });
  return table(["Day"], columns.map(({ name }) => name), days.toReversed().map((day) => [dayName(day), ...figures(day)]));
}

/** @param {ModelTotals[]} models */
function tableOfModels(models) {
  const rows = models.map((each) => [
    modelName(each) || "Not recorded",
    each.promptVersion || "–",
    ...Object.values(MODEL_COLUMNS).map((figure) => figure(each)),
  ]);
  return table(["Model", "Prompt"], Object.keys(MODEL_COLUMNS), rows);
}

/** @param {string[]} labels The first columns. @param {string[]} figures The columns of numbers. @param {string[][]} rows */
function table(labels, figures, rows) {
  /** @param {"th" | "td"} tag @param {string[]} cells */
  const row = (tag, cells) => create("tr", "", ...cells.map((cell, index) => create(tag, index < labels.length ? "" : "right", cell)));
  const body = create("tbody", "", ...rows.map((cells) => row("td", cells)));
  return create("table", "", create("thead", "", row("th", [...labels, ...figures])), body);
}

/** @param {Day[]} days @param {Exclude<keyof Day, "day" | "firstTokenMs">} field */
function sum(days, field) {
  return days.reduce((total, day) => total + day[field], 0);
}

/** @param {number} part @param {number} whole */
function share(part, whole) {
  return (whole && part / whole).toLocaleString(undefined, { style: "percent", maximumFractionDigits: 1 });
}
