// Who used what, and when: a tenant's own usage, or with the admin key everyone's.

import { getEveryPage } from "../api.js";
import { el, fill } from "../dom.js";
import { number } from "../format.js";
import { failure, field, heading, note, options, table } from "../widgets.js";
import { barChart } from "./chart.js";

const MEASURES = {
  requests: "Requests",
  errors: "Errors",
  prompt_tokens: "Prompt tokens",
  generated_tokens: "Generated tokens",
  compute_seconds: "Compute seconds",
};
const PERIODS = {
  "24h": { caption: "Last 24 hours", unit: "hour", count: 24 },
  "7d": { caption: "Last 7 days", unit: "day", count: 7 },
  "30d": { caption: "Last 30 days", unit: "day", count: 30 },
  "90d": { caption: "Last 90 days", unit: "day", count: 90 },
};
const DATE = { month: "short", day: "numeric" };
const UNITS = {
  hour: { ms: 3_600_000, style: { ...DATE, hour: "2-digit", minute: "2-digit", hourCycle: "h23" } },
  day: { ms: 86_400_000, style: DATE },
};
const BARE = "No adapter";
const GROUPS = {
  tenant: { caption: "Tenant", by: ["tenant"], name: (row) => row.tenant },
  adapter: { caption: "Adapter", by: ["adapter"], name: (row) => row.adapter ?? BARE },
  version: {
    caption: "Version",
    by: ["adapter", "version"],
    name: ({ adapter, version }) => (adapter ? [adapter, version].filter(Boolean).join("@") : BARE),
  },
  base: { caption: "Base", by: ["base"], name: (row) => row.base ?? "Unknown model" },
  task: { caption: "Task", by: ["task"], name: (row) => row.task ?? "Unknown task" },
};
const SERIES_SHOWN = 5; // theme.css has a colour for each, and one for the rest
const ROWS_SHOWN = 200;

export async function usageView({ query, me, signal }) {
  const isAdmin = me.scopes.includes("admin");
  const filters = Object.fromEntries([...query].filter(([name]) => ["tenant", "adapter"].includes(name)));
  const captions = (choices) => Object.entries(choices).map(([value, { caption }]) => [value, caption]);
  const choose = (name, choices) => {
    const select = el("select", {}, options(choices));
    if (choices.some(([value]) => value === query.get(name))) select.value = query.get(name);
    return select;
  };
  const measure = choose("measure", Object.entries(MEASURES));
  const period = choose("period", captions(PERIODS));
  const group = choose("group", captions(GROUPS).filter(([value]) => isAdmin || value !== "tenant"));
  const results = el("div", { class: "stack" });
  let asked = 0;

  const load = () => loadUsage(PERIODS[period.value], GROUPS[group.value], filters, isAdmin);

  async function onchange() {
    const mine = ++asked;
    const chosen = { ...filters, measure: measure.value, period: period.value, group: group.value };
    if (!signal.aborted) history.replaceState(null, "", `#/usage?${new URLSearchParams(chosen)}`);
    results.ariaBusy = "true";
    const content = await load().then((usage) => report(usage, measure.value), failure);
    if (mine === asked) fill(results, content).ariaBusy = null;
  }

  fill(results, report(await load(), measure.value));
  const fields = [field("Measure", measure), field("Period", period), field("Group by", group)];
  const only = Object.entries(filters).map((filter) => filter.join(" "));
  const whose = isAdmin ? "Every tenant's requests." : `The requests of ${me.tenant}.`;
  return el(
    "div",
    { class: "stack" },
    heading("Usage", [
      only.length > 0 ? [`Only ${only.join(" and ")}. `, el("a", { href: "#/usage" }, "Show all"), "."] : whose,
      " Times are in UTC.",
    ]),
    el("div", { class: "card row", onchange }, fields),
    results,
  );
}

/** Gives the captions of the period's `times`, and `rows` that have their group's `name` and their time's `index`. */
async function loadUsage({ unit, count }, group, filters, isAdmin) {
  const { ms, style } = UNITS[unit];
  const start = (Math.floor(Date.now() / ms) - count + 1) * ms;
  const withTenant = isAdmin && group.by.includes("adapter"); // two tenants may use one name
  const items = await getEveryPage("v1/usage", {
    ...filters,
    start: new Date(start).toISOString(),
    group_by: [...(withTenant ? ["tenant"] : []), ...group.by, unit].join(),
  });
  const rows = items.map((item) => ({
    ...item,
    name: withTenant ? `${item.tenant} / ${group.name(item)}` : group.name(item),
    index: Math.round((Date.parse(item[unit]) - start) / ms),
  }));
  const length = rows.reduce((most, { index }) => Math.max(most, index + 1), count); // the server's clock may be ahead
  const format = new Intl.DateTimeFormat("en", { ...style, timeZone: "UTC" });
  return { unit, group, rows, times: Array.from({ length }, (_, index) => format.format(start + index * ms)) };
}

function total(rows, measure) {
  return rows.reduce((sum, row) => sum + row[measure], 0);
}

function report({ unit, group, rows, times }, measure) {
  if (rows.length === 0) return el("p", { class: "card note" }, "There were no requests in this period.");
  const groups = [...Map.groupBy(rows, ({ name }) => name)];
  groups.sort(([, left], [, right]) => total(right, measure) - total(left, measure));
  const rest = groups.slice(SERIES_SHOWN).flatMap(([, own]) => own);
  const charted = groups.length > SERIES_SHOWN + 1 ? [...groups.slice(0, SERIES_SHOWN), ["All others", rest]] : groups;
  const series = charted.map(([name, own]) => {
    const values = times.map(() => 0);
    for (const row of own) values[row.index] += row[measure];
    return { name, values };
  });
  const byTime = [...Map.groupBy(rows, ({ index }) => index)].sort(([left], [right]) => right - left);

  const title = `${MEASURES[measure]} by ${unit}`;
  const format = (value) => number(value, 3);
  const line = ([name, own]) => [name, ...Object.keys(MEASURES).map((each) => format(total(own, each)))];
  const figures = (label, first, entries) =>
    table(label, [first, ...Object.values(MEASURES)], entries.map(line), { class: "numbers" });
  return [
    el(
      "section",
      { class: "card stack" },
      el("h2", {}, title),
      barChart({ title, times, series, format, whole: measure !== "compute_seconds" }),
    ),
    el(
      "section",
      { class: "card stack" },
      figures("Totals", group.caption, [...groups.slice(0, ROWS_SHOWN), ["In all", rows]]),
      groups.length > ROWS_SHOWN &&
        note(`These are the first ${ROWS_SHOWN}. `, el("code", {}, "loramux usage"), " lists them all."),
      el(
        "details",
        {},
        el("summary", {}, `By ${unit}`),
        figures(`Totals by ${unit}`, "Time", byTime.map(([index, own]) => [times[index], own])),
      ),
    ),
  ];
}
