"""A real Prometheus scrapes the shared server under load, and answers what the dashboard and alerts ask."""

import asyncio
import itertools
import json
import math
import re
import time
from collections import Counter
from dataclasses import dataclass
from string import Template

import httpx
import pytest
import yaml

from loadtests.arrivals import closed_loop
from loadtests.http_client import HttpClient, encode_post
from tests.cluster.services import Service
from tests.deploy.programs import DEPLOY, find, prometheus_settings, run
from tests.support.models import make_adapter
from tests.support.server import ROOT, Tenant, wait_for

DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"] if panel["type"] != "row"}
ALERTS = DEPLOY / "prometheus" / "alerts.yml"
NEW_TOKENS = 6


class Prometheus(Service):
    """With the shipped settings, but for the target's address, its key's path and a quicker scrape."""

    def __init__(self, server):
        self._program = find("prometheus")
        super().__init__()
        settings = prometheus_settings(server.data_dir / "metrics.key")
        settings["global"]["scrape_interval"] = "500ms"
        settings["scrape_configs"][0]["static_configs"] = [{"targets": [f"127.0.0.1:{server.metrics_port}"]}]
        (self.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))

    def start(self):
        def has_scraped():
            try:
                return self.value('sum(up{job="loramux"})') == 1
            except httpx.HTTPError:
                return False

        paths = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        self._run([self._program, *paths, f"--web.listen-address=127.0.0.1:{self.port}"], has_scraped)

    def query(self, expression):
        """Each series' labels and value."""
        url = f"http://127.0.0.1:{self.port}/api/v1/query"
        reply = httpx.get(url, params={"query": expression}, trust_env=False, verify=False)
        series = reply.raise_for_status().json()["data"]["result"]
        return [(each["metric"], float(each["value"][1])) for each in series]

    def value(self, expression):
        return sum(value for _, value in self.query(expression))


@dataclass
class Traffic:
    tenant: Tenant
    sent: Counter  # by base and the status that it should end with
    outcomes: Counter  # as the load generator saw them

    def expand(self, expression):
        """As Grafana would, with every base chosen and this tenant's canary."""
        variables = {each["name"]: each.get("allValue") for each in DASHBOARD["templating"]["list"]}
        chosen = {"tenant": self.tenant.name, "adapter": "intent", "__rate_interval": "5m"}
        return Template(expression).substitute(variables | chosen)


@pytest.fixture(scope="module")
def prometheus(server):
    with Prometheus(server) as running:
        yield running


@pytest.fixture(scope="module")
def traffic(server, prometheus, base_paths, tmp_path_factory):
    tenant = server.new_tenant()
    for seed in (1, 2):
        tenant.upload(
            "intent", "bert", make_adapter(base_paths["bert"], tmp_path_factory.mktemp("a"), seed=seed)
        )
    tenant.http.put("/v1/adapters/intent/traffic", json={"weights": {"1": 50, "2": 50}}).raise_for_status()
    generate = {"prompt": "Hello", "model": "llama", "max_tokens": NEW_TOKENS, "ignore_eos": True}
    requests = itertools.cycle(
        [
            *[("bert", "ok", "/v1/models/intent/text-classification", {"inputs": "My card is late."})] * 3,
            ("bert", "invalid_input", "/v1/models/intent/text-classification", {"inputs": "word " * 2000}),
            ("llama", "ok", "/v1/completions", generate),
        ]
    )
    traffic = Traffic(tenant, Counter(), Counter())

    async def load():
        client = HttpClient(server.http_port)

        async def send(_sample):
            base, status, path, body = next(requests)
            traffic.sent[base, status] += 1
            await client.send(encode_post(path, body, tenant.headers))

        result = await closed_loop(send, in_flight=8, seconds=120, requests=100)
        traffic.outcomes.update(sample.outcome for sample in result.samples)
        client.close()

    # Twice, since a rate needs a scrape from before a counter's last rise.
    for _ in range(2):
        asyncio.run(load())
        settled = time.time() + 2  # Engines report every second.
        wait_for(lambda: prometheus.value("timestamp(up)") > settled, what="a scrape")  # noqa: B023
    return traffic


def test_counts_equal_what_the_load_generator_sent(prometheus, traffic):
    own = f'{{tenant="{traffic.tenant.name}"}}'
    counted = prometheus.query(f"sum by (base, status) (loramux_requests_total{own})")
    assert {(labels["base"], labels["status"]): value for labels, value in counted} == traffic.sent
    assert traffic.outcomes == {"ok": 160, "failed": 40}
    assert (
        prometheus.value(f"loramux_generation_tokens_total{own}") == NEW_TOKENS * traffic.sent["llama", "ok"]
    )
    assert prometheus.value(f"loramux_adapter_requests_total{own}") == 160


@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_gives_numbers(title, prometheus, traffic):
    assert PANELS[title]["targets"]
    for target in PANELS[title]["targets"]:
        series = prometheus.query(traffic.expand(target["expr"]))
        assert any(math.isfinite(value) for _, value in series), target["expr"]
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert any(label in labels for labels, _ in series), target["legendFormat"]


def test_the_canary_is_shown_beside_the_version_it_replaces(prometheus, traffic):
    for title in ("Traffic by version", "Errors by version", "Latency by version"):
        series = prometheus.query(traffic.expand(PANELS[title]["targets"][0]["expr"]))
        assert {labels["version"] for labels, value in series if value > 0} == {"1", "2"}


def test_the_dashboards_menus_offer_what_was_used(server, prometheus, traffic):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            offered[label] = {labels.get(label) for labels, _ in prometheus.query(traffic.expand(selector))}
    assert traffic.tenant.name in offered.pop("tenant")
    assert offered == {"namespace": {None}, "base": set(server.config["bases"]), "adapter": {"intent"}}


def test_alerts_name_metrics_that_exist(prometheus, traffic):
    names = set(re.findall(r"loramux_\w+", ALERTS.read_text()))
    assert names
    assert {name for name in names if not prometheus.query(f'{name}{{job="loramux"}}')} == set()


def test_promtool_finds_no_fault_in_a_scrape(server, traffic):
    scrape = server.admin.get(server.metrics_url).text
    assert "loramux_adapter_requests_total{" in scrape
    run("promtool", "check", "metrics", input=scrape)
    run("promtool", "check", "metrics", input=server.anonymous.get(server.metrics_url).text)


def test_the_manual_lists_exactly_the_metrics_that_are_served(server):
    served = re.findall(r"^# TYPE loramux_(\w+)", server.admin.get(server.metrics_url).text, re.MULTILINE)
    manual = (ROOT / "docs" / "metrics.md").read_text()
    assert set(re.findall(r"^\| `(\w+)` \| (?:counter|gauge|histogram) ", manual, re.MULTILINE)) == set(
        served
    )
