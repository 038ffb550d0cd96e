// Every tenant, and the bases that they depend on. It needs the admin key.

import { getBases, getEveryPage, send } from "../api.js";
import { el, fill } from "../dom.js";
import { counted, field, heading, nameInput, note, searchableList } from "../widgets.js";
import { changeForm } from "./change-form.js";
import { holdings, tenantDetail } from "./detail.js";
import { secret } from "./keys.js";

export async function tenantsView({ item, signal }) {
  if (item) return tenantDetail(item, signal);

  const list = searchableList({ title: "All tenants", noun: "tenant", none: "There are no tenants yet.", row });
  const dependants = el("ul", { class: "entries", "aria-label": "Bases" });
  const name = nameInput();

  async function reload() {
    const [tenants, served] = await Promise.all([getEveryPage("v1/tenants"), getBases()]);
    list.show(tenants);
    const bases = new Set([...served, ...tenants.flatMap((tenant) => tenant.bases)]);
    fill(dependants, [...bases].map((base) => baseRow(base, served.includes(base), tenants)));
  }

  async function create() {
    const made = await (await send("v1/tenants", { method: "POST", body: { name: name.value } })).json();
    name.value = "";
    return secret(`Created ${made.name}, with a key that has both scopes.`, made.key);
  }

  await reload();
  return el(
    "div",
    { class: "stack" },
    heading("Tenants", "Open a tenant to change its limits and keys."),
    el(
      "div",
      { class: "columns" },
      list.element,
      el(
        "div",
        { class: "stack" },
        changeForm(
          { title: "New tenant", caption: "Create the tenant", make: create, reload, signal },
          field("Name", name),
        ),
        el(
          "section",
          { class: "card stack" },
          el("h2", {}, "Bases"),
          note("The tenants that have a version on each. Any tenant may also call a base itself."),
          dependants,
        ),
      ),
    ),
  );
}

function link({ name }) {
  return el("a", { href: `#/tenants/${name}` }, name);
}

function row(tenant) {
  return el("li", {}, link(tenant), el("small", {}, holdings(tenant)));
}

function baseRow(base, isServed, tenants) {
  const links = tenants.filter(({ bases }) => bases.includes(base)).map(link);
  return el(
    "li",
    {},
    el("strong", {}, base),
    !isServed && el("span", { class: "badge trouble" }, "Not served"),
    links.length > 0
      ? el("details", {}, el("summary", {}, counted(links.length, "tenant")), el("div", { class: "actions" }, links))
      : el("small", {}, "No tenant"),
  );
}
