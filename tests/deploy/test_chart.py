"""What the chart renders, held against the server's settings and against Ray's own readers."""

import base64
import importlib.metadata
import json

import pytest
import yaml

from loramux.config import (
    DEFAULT_BASES,
    Autoscaling,
    BaseConfig,
    Config,
    RequestLimits,
    StoreConfig,
    TenantDefaults,
)
from tests.deploy.chart import CHART, CLUSTER, EXTRAS, GPU, MONITORING, SINGLE, Render, helm
from tests.deploy.programs import DEPLOY

both_modes = pytest.mark.parametrize("mode", [SINGLE, CLUSTER], ids=["single", "cluster"])


@pytest.fixture(scope="module")
def cluster():
    return Render(CLUSTER)


def selects(selector, pod):
    return selector["matchLabels"].items() <= pod["metadata"]["labels"].items()


@both_modes
def test_helm_lint_passes(mode):
    for values, flags in [(mode, ()), (mode | EXTRAS | MONITORING, GPU)]:
        result = helm("lint --strict", values, *flags)
        assert result.returncode == 0, result.stdout + result.stderr


@both_modes
def test_the_server_takes_the_rendered_settings(mode):
    flags = ["--set", "settings.bases.qwen.model=Qwen/Qwen2.5-7B-Instruct", "--set", "tls.secretName=tls"]
    large = ["--set-json", "settings.bases.qwen.kv_cache_bytes=21474836480"]
    size = ["--set", "settings.tenant_defaults.max_storage_bytes=5GiB"]
    config = Config.model_validate(Render(mode, *GPU, *flags, *large, *size).settings)
    assert config.tenant_defaults.max_storage_bytes == 5 << 30
    assert list(config.bases) == ["qwen"]
    assert config.bases["qwen"].kv_cache_bytes == 20 << 30
    assert config.tls is not None


@both_modes
def test_with_no_bases_it_serves_the_usual_two(mode):
    config = Config.model_validate(Render(mode).settings)
    assert {name: base.model for name, base in config.bases.items()} == DEFAULT_BASES
    assert config.examples


def test_a_base_beats_the_defaults_and_only_engines_get_gpus():
    own = ["--set", "settings.bases.a.model=a,settings.bases.a.gpus=0,settings.bases.a.replicas=3"]
    render = Render(CLUSTER, *GPU, *own, "--set", "settings.bases.b.model=b")
    a, b = Config.model_validate(render.settings).bases.values()
    assert (a.gpus, b.gpus, b.device) == (0, 1, "cuda")
    [[fixed], [scaled]] = (render.applications[f"loramux.{name}"]["deployments"] for name in "ab")
    assert (fixed["num_replicas"], scaled["autoscaling_config"]["max_replicas"]) == (3, 4)
    limits = {role: render.container(role)["resources"]["limits"] for role in render.pods}
    assert [role for role in limits if "nvidia.com/gpu" in limits[role]] == ["engine"]
    assert render.container("engine")["image"].endswith("-cuda")


def test_a_single_pod_with_a_gpu_must_use_it():
    assert {base.device for base in Config.model_validate(Render(SINGLE, *GPU).settings).bases.values()} == {
        "cuda"
    }
    own = "settings.bases.a.model=a,settings.bases.a.device=cpu,settings.bases.b.model=b"
    bases = Config.model_validate(Render(SINGLE, *GPU, "--set", own).settings).bases
    assert (bases["a"].device, bases["b"].device) == ("cpu", "cuda")


def test_the_schema_knows_every_setting_that_the_chart_does_not_set():
    schema = json.loads((CHART / "values.schema.json").read_text())
    settings, base = (
        schema["properties"]["settings"]["properties"],
        schema["definitions"]["base"]["properties"],
    )
    addresses = {"host", "http_port", "grpc_port", "metrics_port", "tls"}
    others = {"admin_key", "metrics_key_file", "data_dir", "gateways", "gateway_resources"}
    assert set(settings) == set(Config.model_fields) - addresses - others
    assert set(base) == set(BaseConfig.model_fields) - {"resources"}
    assert set(base["replicas"]["oneOf"][1]["properties"]) == set(Autoscaling.model_fields)
    assert set(settings["store"]["properties"]) == set(StoreConfig.model_fields) - {"database"}
    assert set(settings["limits"]["properties"]) == set(RequestLimits.model_fields)
    assert set(settings["tenant_defaults"]["properties"]) == set(TenantDefaults.model_fields)


def test_versions_are_the_packages(cluster):
    version = importlib.metadata.version("loramux")
    assert cluster.container("head")["image"] == f"loramux:{version}-cpu"
    assert f"loramux:{version}-cpu" in (DEPLOY / "compose.yaml").read_text()
    assert cluster.ray_cluster["rayVersion"] == importlib.metadata.version("ray")


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"mode": "both"}, "mode"),
        ({"replicas": 2}, "replicas"),
        ({"settings": {"admin_key": "in plain text"}}, "admin_key"),
        ({"settings": {"store": {"database": "postgresql://user:password@host/name"}}}, "database"),
        ({"settings": {"bases": {"bert": {"revision": "main"}}}}, "model"),
        ({"secrets": {"adminKey": {"name": ""}}}, "secrets.adminKey.name"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"mode": "cluster"}, "settings.store.blobs"),
        (CLUSTER | {"secrets": {"database": {"name": ""}}}, "secrets.database.name"),
        (CLUSTER | {"cluster": {"engines": {"minPods": 9}}}, "minPods"),
        (
            {
                "settings": {"bases": {"big": {"model": "big", "tensor_parallel": 4}}},
                "single": {"resources": {"limits": {"nvidia.com/gpu": 2}}},
            },
            "big.tensor_parallel",
        ),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    result = helm("template loramux", values)
    assert result.returncode != 0
    assert named in result.stderr.partition("Error:")[2]


@both_modes
def test_secrets_are_references_and_the_needed_ones_are_required(mode):
    render = Render(mode)
    assert not render.all("Secret")
    for role in render.pods:
        variables = render.variables(role)
        assert not variables["LORAMUX_ADMIN_KEY"]["secretKeyRef"]["optional"]
        assert variables["LORAMUX_STORE__DATABASE"]["secretKeyRef"]["optional"] == (mode is SINGLE)


@both_modes
def test_a_pod_outlives_its_drain(mode):
    render = Render(mode, "--set", "settings.drain_seconds=600")
    for role, pod in render.pods.items():
        lame = int(render.container(role)["lifecycle"]["preStop"]["exec"]["command"][1])
        stop = int(render.variables(role).get("RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S", 630))
        assert 615 < stop < pod["spec"]["terminationGracePeriodSeconds"] - lame


@both_modes
def test_a_change_of_settings_replaces_the_pods(mode):
    before, after = Render(mode), Render(mode, "--set", "settings.log_level=debug")
    assert all(before.pods[role] != after.pods[role] for role in before.pods)


def test_in_place_changes_keep_the_cluster():
    in_place = CLUSTER | {"cluster": {"settingsChange": "InPlace"}}
    before, after = Render(in_place), Render(in_place, "--set", "settings.log_level=debug")
    assert before.ray_cluster == after.ray_cluster
    assert before.serve_config != after.serve_config


def with_bases(change, **bases):
    bases = {name: {"model": name, **own} for name, own in bases.items()}
    return Render(
        CLUSTER | {"settings": CLUSTER["settings"] | {"bases": bases}, "cluster": {"settingsChange": change}}
    )


def test_a_base_is_added_or_changed_in_place_without_touching_another_application():
    before, after = with_bases("InPlace", a={}, b={}), with_bases("InPlace", a={}, b={"threads": 1}, c={})
    assert before.ray_cluster == after.ray_cluster
    changed = [name for name, own in after.applications.items() if own != before.applications.get(name)]
    assert changed == ["loramux.b", "loramux.c"]


@pytest.mark.parametrize(("few", "many"), [(1, 3), ({"max": 2}, {"min": 2, "max": 5, "target_requests": 8})])
def test_resizing_a_base_restarts_nothing(few, many):
    from ray.serve._private.application_state import get_app_code_version
    from ray.serve.schema import ServeApplicationSchema

    before, after = (with_bases("NewCluster", a={"replicas": replicas}) for replicas in (few, many))
    assert before.ray_cluster == after.ray_cluster
    old, new = (
        ServeApplicationSchema.model_validate(each.applications["loramux.a"]) for each in (before, after)
    )
    assert old != new
    assert get_app_code_version(old) == get_app_code_version(new)


@pytest.mark.parametrize(
    "replicas",
    [
        {"max": 2},
        {"min": 0, "max": 3, "target_requests": 0.5, "upscale_seconds": 0, "downscale_seconds": 0},
        {"min": 2, "max": 3, "upscale_seconds": 45},
    ],
)
def test_the_chart_scales_a_base_as_the_server_would(replicas):
    from ray.serve.config import AutoscalingConfig

    from loramux.serving.scaling import replica_options

    application, wanted = (
        with_bases("InPlace", a={"replicas": replicas}).applications["loramux.a"],
        Autoscaling(**replicas),
    )
    rendered = AutoscalingConfig(**application["deployments"][0]["autoscaling_config"])
    assert rendered.model_dump() == replica_options(wanted)["autoscaling_config"].model_dump()
    assert Config.model_validate(application["args"]).bases["a"].least_replicas == min(wanted.min, 1)


def test_serve_reads_the_config_and_starts_no_proxy(cluster):
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate(cluster.serve_config)
    assert config.proxy_location == "Disabled"
    assert [each.route_prefix for each in config.applications] == [None] * 3


@pytest.mark.parametrize("flags", [(), GPU], ids=["cpu", "gpu"])
def test_rays_autoscaler_finds_exactly_one_kind_of_pod_for_each_replica(flags):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    render = Render(CLUSTER, *flags)
    resource = {"metadata": {"name": "loramux", "namespace": "inference"}, "spec": render.ray_cluster}
    kinds = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]

    def fitting(**needs):
        return [
            name
            for name, kind in kinds.items()
            if all(kind["resources"].get(each, 0) >= amount for each, amount in needs.items())
        ]

    config = Config.model_validate(render.settings)
    assert fitting(**config.gateway_resources) == ["gateway"]
    for base in config.bases.values():
        assert fitting(CPU=base.cpus, GPU=base.gpus or 0, **base.resources) == ["engine"]
    assert (kinds["engine"]["min_workers"], kinds["engine"]["max_workers"]) == (1, 4)


def test_kuberay_is_never_left_to_look_for_serves_proxy(cluster):
    spec = cluster.one("RayService")["spec"]
    assert spec["excludeHeadPodFromServeSvc"]
    assert all("readinessProbe" in cluster.container(role) for role in ("gateway", "engine"))
    # The operator takes a command that holds these words for the whole command.
    assert all("ray start" not in cluster.container(role)["args"][0] for role in cluster.pods)
    # It would put the head's `serve` ports in place of ours, and it needs `dashboard` to deploy.
    assert {port["name"] for port in cluster.container("head")["ports"]} == {"gcs-server", "dashboard"}


def test_rays_ports_are_closed_and_need_a_token(cluster):
    assert cluster.ray_cluster["authOptions"] == {"mode": "token"}
    assert cluster.groups["head"]["serviceType"] == "ClusterIP"
    assert [port["port"] for port in cluster.one("RayService")["spec"]["serveService"]["spec"]["ports"]] == [
        8000,
        8001,
    ]
    policy = cluster.one("NetworkPolicy")["spec"]
    assert all(selects(policy["podSelector"], pod) for pod in cluster.pods.values())
    open_to_all = [rule["ports"] for rule in policy["ingress"] if "from" not in rule]
    assert open_to_all == [[{"port": 8000}, {"port": 8001}]]
    every_port = [rule["from"] for rule in policy["ingress"] if "ports" not in rule]
    assert every_port == [[{"podSelector": policy["podSelector"]}]]


def test_no_monitoring_peers_closes_the_metrics_port():
    rules = Render({"networkPolicy": {"monitoring": []}}).one("NetworkPolicy")["spec"]["ingress"]
    assert rules == [{"ports": [{"port": 8000}, {"port": 8001}]}]


def test_each_budget_covers_its_own_pods():
    render = Render(CLUSTER, "--set", "cluster.engines.minAvailable=1")
    covered = {
        budget["metadata"]["name"]: [
            role for role, pod in render.pods.items() if selects(budget["spec"]["selector"], pod)
        ]
        for budget in render.all("PodDisruptionBudget")
    }
    assert covered == {f"loramux-{role}": [role] for role in ("head", "gateway", "engine")}


@both_modes
@pytest.mark.parametrize("own", ["", "mine"])
def test_gateways_read_the_key_that_prometheus_is_given(mode, own):
    render = Render(mode | MONITORING | {"secrets": {"metricsKey": {"name": own}}})
    sent = render.one("PodMonitor")["spec"]["podMetricsEndpoints"][0]["authorization"]["credentials"]
    role = "server" if mode is SINGLE else "gateway"
    file = Config.model_validate(render.settings).metrics_key_file
    [mount] = [
        each for each in render.container(role)["volumeMounts"] if each["mountPath"] == str(file.parent)
    ]
    [volume] = [each for each in render.pods[role]["spec"]["volumes"] if each["name"] == mount["name"]]
    assert volume["secret"] == {
        "secretName": sent["name"],
        "items": [{"key": sent["key"], "path": file.name}],
    }
    if own:
        assert (sent["name"], render.all("Secret")) == (own, [])
    else:
        made = render.one("Secret")
        assert made["metadata"]["name"] == sent["name"]
        assert len(base64.b64decode(made["data"][sent["key"]])) == 48
        again = Render(mode | MONITORING)
        assert again.one("Secret") != made
        assert again.pods == render.pods


@both_modes
def test_monitoring_scrapes_the_gateways_and_carries_the_shipped_files(mode):
    render = Render(mode | MONITORING)
    monitor = render.one("PodMonitor")["spec"]
    port = {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": Config().metrics_port}
    scraped = [
        role
        for role, pod in render.pods.items()
        if selects(monitor["selector"], pod) and port in render.container(role).get("ports", [])
    ]
    assert scraped == ["server" if mode is SINGLE else "gateway"]

    [shipped] = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"]
    [group] = render.one("PrometheusRule")["spec"]["groups"]
    for rule, original in zip(group["rules"], shipped["rules"], strict=True):
        assert rule["expr"].count('namespace="inference"') == rule["expr"].count("{") > 0
        assert rule["expr"].replace(', namespace="inference"', "") == original["expr"]
    [dashboard] = [each["data"] for each in render.all("ConfigMap") if "loramux.json" in each["data"]]
    assert json.loads(dashboard["loramux.json"]) == json.loads(
        (DEPLOY / "grafana/dashboard.json").read_text()
    )
