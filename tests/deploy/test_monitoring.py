import json
import re

import pytest
from prometheus_client import generate_latest

from server.metrics import Metrics
from tests.conftest import ROOT


@pytest.mark.parametrize("name", ["alerts.yaml", "dashboard.json", "helm/tokenmill/templates/autoscaler.yaml"])
def test_only_metrics_that_exist_are_used(name):
    text = (ROOT / "deploy" / name).read_text()
    exported = set(re.findall(r"^tokenmill_\w+", generate_latest(Metrics()).decode(), re.MULTILINE))
    assert set() < set(re.findall(r"tokenmill_\w+", text)) <= exported
    assert not name.endswith(".json") or json.loads(text)["panels"]
