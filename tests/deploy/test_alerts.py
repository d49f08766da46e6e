"""The alert rules, in Prometheus's own checker and against the real service's metrics."""

import re

import httpx

from tests.deploy.tools import ROOT, output_of


def test_each_alert_fires_when_it_should():
    assert "SUCCESS: 5 rules" in output_of("promtool", "check", "rules", "deploy/alerts.yaml")
    assert "SUCCESS" in output_of("promtool", "test", "rules", "tests/deploy/alert_cases.yaml")


def test_the_service_has_the_metrics_that_the_rules_read(server_url):
    read = set(re.findall(r"\b(?:opserve|process)_\w+", (ROOT / "deploy/alerts.yaml").read_text()))
    served = set(re.findall(r"# TYPE (\w+)", httpx.get(f"{server_url}/metrics").text))
    assert read and read <= served
