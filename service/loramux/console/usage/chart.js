// A chart of stacked bars. Its places are percentages, so it fits any width and its text keeps its size.

import { el, svg } from "../dom.js";

const tick = (value) => value.toLocaleString("en", { notation: "compact", maximumSignificantDigits: 3 });

/** A round number that is at least `value`, and whose half is round too. */
function roundedUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 4, 6, 8, 10].map((step) => step * power).find((top) => top >= value);
}

/** `series` are `{name, values}`, with a value for each of `times`. `format` writes a value out. */
export function barChart({ title, times, series, format, whole }) {
  const totals = times.map((_, index) => series.reduce((sum, { values }) => sum + values[index], 0));
  const top = roundedUp(Math.max(...totals, whole ? 2 : 0) || 1);
  const slot = 100 / times.length;
  const bars = times.map((time, index) => {
    let stacked = 0;
    return series.map(({ name, values }, rank) => {
      const height = (100 * values[index]) / top;
      if (height === 0) return null;
      stacked += height;
      const place = { x: `${(index + 0.1) * slot}%`, y: `${100 - stacked}%`, width: `${0.8 * slot}%` };
      const caption = svg("title", {}, `${name}, ${time}: ${format(values[index])}`);
      return svg("rect", { "--series": `var(--series-${rank})`, ...place, height: `${height}%` }, caption);
    });
  });
  const rules = [0, 0.5, 1].map((share) => {
    const y = `${100 * (1 - share)}%`;
    return [svg("line", { x2: "100%", y1: y, y2: y }), svg("text", { x: -8, y, class: "value" }, tick(top * share))];
  });
  const middle = Math.floor(times.length / 2);
  const marks = [
    [0, 0, "start"],
    [middle, (middle + 0.5) * slot, "middle"],
    [times.length - 1, 100, "end"],
  ].map(([index, x, anchor]) =>
    svg("text", { x: `${x}%`, y: "100%", dy: 20, "text-anchor": anchor, class: anchor }, times[index]),
  );
  const legend = series.map(({ name }, rank) => el("li", { "--series": `var(--series-${rank})` }, name));
  return el(
    "figure",
    { class: "chart" },
    svg("svg", { role: "img", "aria-label": `${title}. The tables below have its figures.` }, rules, bars, marks),
    el("ul", { class: "legend" }, legend),
  );
}
