import yaml

from tests.deploy.programs import DEPLOY, prometheus_settings, run
from tests.support.server import ROOT

CASES = ROOT / "tests" / "deploy" / "alert_cases.yml"


def test_prometheus_takes_its_settings_and_the_rules(tmp_path):
    (tmp_path / "key").touch()
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(prometheus_settings(tmp_path / "key")))
    assert "rules found" in run("promtool", "check", "config", tmp_path / "prometheus.yml")


def test_every_alert_fires_when_it_should_and_is_otherwise_quiet():
    assert "SUCCESS" in run("promtool", "test", "rules", CASES)

    [group] = yaml.safe_load((DEPLOY / "prometheus" / "alerts.yml").read_text())["groups"]
    checks = [
        check for case in yaml.safe_load(CASES.read_text())["tests"] for check in case["alert_rule_test"]
    ]
    covered = {(check["alertname"], bool(check.get("exp_alerts"))) for check in checks}
    assert covered == {(rule["alert"], fires) for rule in group["rules"] for fires in (True, False)}
