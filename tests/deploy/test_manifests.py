"""The image and the manifests agree with each other, and with the server."""

import json
import re
from pathlib import Path

import yaml

from pipeflow.cli.options import parse
from pipeflow.server import CallApp
from pipeflow.server.access import SECRET_VARIABLE
from pipeflow.server.calls import AFTER_HANG_UP, FAREWELL
from pipeflow.server.http import Request

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()
FOLDER = ROOT / "deploy/kubernetes"
OBJECTS = {
    each["kind"]: each["spec"]
    for name in yaml.safe_load((FOLDER / "kustomization.yaml").read_text())["resources"]
    for each in yaml.safe_load_all((FOLDER / name).read_text())
}
POD = OBJECTS["Deployment"]["template"]["spec"]
[CONTAINER] = POD["containers"]


def options():
    _, *entry_point = json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.M)[1])
    return parse([*entry_point, *CONTAINER["args"]])


def test_the_image_copies_what_the_build_context_lets_in():
    copied = " ".join(re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.M)).split()
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
    assert sorted(copied) == sorted(let_in)
    assert all((ROOT / each).exists() for each in copied)


def test_a_pod_is_reachable_authenticated_and_not_root():
    assert (options().host, options().port) == ("0.0.0.0", CONTAINER["ports"][0]["containerPort"])
    assert not options().unauthenticated
    assert SECRET_VARIABLE in [each["name"] for each in CONTAINER["env"]]
    assert f"\nUSER {POD['securityContext']['runAsUser']}\n" in DOCKERFILE


def test_the_grace_period_outlasts_the_drain():
    pause = float(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    longest = pause + options().drain_seconds + AFTER_HANG_UP + FAREWELL
    assert POD["terminationGracePeriodSeconds"] > longest


async def test_the_probes_and_the_autoscaler_ask_for_what_the_server_has():
    app = CallApp(print)
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        request = Request("GET", CONTAINER[probe]["httpGet"]["path"], "", {})
        app.calls.is_draining = False
        assert (await app.respond(request)).status == 200
        app.calls.is_draining = True
        assert (await app.respond(request)).status == (503 if probe == "readinessProbe" else 200)
    [metric] = [each["pods"] for each in OBJECTS["HorizontalPodAutoscaler"]["metrics"]]
    served = (await app.respond(Request("GET", "/metrics", "", {}))).content.decode()
    assert f"# TYPE {metric['metric']['name']} gauge" in served
    assert int(metric["target"]["averageValue"]) < options().max_calls


def test_the_ingress_passes_every_route_but_the_operators():
    [rule] = OBJECTS["Ingress"]["rules"]

    def is_passed(path):
        return any(
            path == each["path"]
            or (each["pathType"] == "Prefix" and path.startswith(each["path"].rstrip("/") + "/"))
            for each in rule["http"]["paths"]
        )

    app = CallApp(print)
    paths = {path for _, path in app.routes} | set(app.sockets)
    assert {path for path in paths if not is_passed(path)} == {"/health", "/ready", "/metrics"}
    assert options().public_url == f"https://{rule['host']}"
