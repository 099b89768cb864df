"""The manifests: against Kubernetes' schemas, against each other, and as plain processes."""

import contextlib
import os
import re
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from tests.clusters.hosts import can_make_namespaces
from tests.clusters.network import Network
from tests.pages import ROOT, blocks
from tests.support import wait_until

DEPLOY = ROOT / "deploy"
KUSTOMIZATION = yaml.safe_load((DEPLOY / "kustomization.yaml").read_text())
OBJECTS = {
    (document["kind"], document["metadata"]["name"]): document
    for file in [*KUSTOMIZATION["resources"], "digits-job.yaml"]
    for document in yaml.safe_load_all((DEPLOY / file).read_text())
}
SETS = {name: found["spec"] for (kind, name), found in OBJECTS.items() if kind == "StatefulSet"}
OLDEST, NEWEST = "1.28", "1.37"


@pytest.mark.parametrize("version", [OLDEST, pytest.param(NEWEST, marks=pytest.mark.slow)])
def test_every_object_fits_its_schema(version):
    for document in OBJECTS.values():
        assert kubernetes_validate.validate(document, version, strict=True) == version


def test_a_misspelt_field_would_not():
    service = OBJECTS["Service", "farhand-worker"]
    with pytest.raises(kubernetes_validate.ValidationError, match="clusterIp"):
        kubernetes_validate.validate(service | {"spec": {"clusterIp": "None"}}, OLDEST, strict=True)


@pytest.mark.parametrize("name", SETS)
def test_selectors_and_ports_agree(name):
    pods = SETS[name]["template"]
    service = OBJECTS["Service", SETS[name]["serviceName"]]["spec"]
    assert service["clusterIP"] == "None"
    assert (
        service["selector"] == SETS[name]["selector"]["matchLabels"] == pods["metadata"]["labels"]
    )

    (container,) = pods["spec"]["containers"]
    ports = {port["containerPort"] for port in container["ports"]}
    assert ports == {port["port"] for port in service["ports"]}
    assert all(str(port) in " ".join(container["args"]) for port in ports)
    assert container["resources"]["limits"].keys() == {"cpu", "memory"}


@pytest.mark.parametrize("name", SETS)
def test_no_probe_is_of_the_kind_that_speaks_no_tls(name):
    (container,) = SETS[name]["template"]["spec"]["containers"]
    probes = [probe for key, probe in container.items() if key.endswith("Probe")]
    assert probes and not any("grpc" in probe for probe in probes)


def make_secrets(folder):
    """Runs the manual's commands for them, and returns the `deploy` folder that they are in."""
    (steps,) = (b for b in blocks(ROOT / "docs" / "deployment.md", "sh") if "etcd.key" in b)
    (folder / "deploy").mkdir(exist_ok=True)
    subprocess.run(["sh", "-ec", steps], cwd=folder, check=True, capture_output=True)
    return folder / "deploy"


def test_kustomize_builds_them_only_with_secrets_and_a_new_token_replaces_the_pods(tmp_path):
    if not shutil.which("kustomize"):
        pytest.skip("kustomize is not installed")
    secrets = shutil.ignore_patterns(".env", "etcd.key", "etcd.pem")
    build = ["kustomize", "build", shutil.copytree(DEPLOY, tmp_path / "deploy", ignore=secrets)]
    assert subprocess.run(build, capture_output=True).returncode != 0

    def built():
        documents = yaml.safe_load_all(subprocess.check_output(build))
        return {(each["kind"], each["metadata"]["name"]): each for each in documents}

    folder, before = make_secrets(tmp_path), built()
    (folder / ".env").write_text("FARHAND_TOKEN=open-sesame-for-the-tests\n")
    after = built()
    changed = {name for name in SETS if before["StatefulSet", name] != after["StatefulSet", name]}
    assert changed == {"farhand-coordinator", "farhand-worker"}
    secret = after["Secret", "farhand-token"]
    assert kubernetes_validate.validate(secret, OLDEST, strict=True) == OLDEST


def test_a_rollout_outwaits_the_name_servers():
    assert all(
        SETS[name]["minReadySeconds"] > 30 for name in ("farhand-coordinator", "farhand-etcd")
    )


class Pod:
    """Does the kubelet's part: fills in variables, and runs a container's command and probes."""

    def __init__(self, network, host, template, folder):
        (self._container,) = template["spec"]["containers"]
        self._network, self._host, self._folder = network, host, folder
        self._variables = {}
        for source in self._container.get("envFrom", ()):
            if "secretRef" in source:
                (secret,) = (
                    s
                    for s in KUSTOMIZATION["secretGenerator"]
                    if s["name"] == source["secretRef"]["name"]
                )
                assert secret["envs"] == [".env"]
                self._variables["FARHAND_TOKEN"] = "open-sesame-for-the-tests"
            else:
                self._variables |= OBJECTS["ConfigMap", source["configMapRef"]["name"]]["data"]
        for variable in self._container.get("env", ()):
            self._variables[variable["name"]] = self._look_up(variable["valueFrom"])

    def _look_up(self, source):
        if "resourceFieldRef" in source:
            kind, resource = source["resourceFieldRef"]["resource"].split(".")
            return self._container["resources"][kind][resource]
        name = self._host.partition(".")[0]
        return {
            "metadata.name": name,
            "metadata.labels['apps.kubernetes.io/pod-index']": name.rpartition("-")[2],
            "status.podIP": self._network.addresses[self._host],
        }[source["fieldRef"]["fieldPath"]]

    def _command(self):
        words = [*self._container.get("command", ["farhand"]), *self._container.get("args", ())]
        for mount in self._container.get("volumeMounts", ()):
            is_secret = mount.get("readOnly")
            volume = self._folder / ("deploy" if is_secret else f"{self._host}/{mount['name']}")
            volume.mkdir(parents=True, exist_ok=True)
            words = [word.replace(f"={mount['mountPath']}", f"={volume}") for word in words]
        return [re.sub(r"\$\((\w+)\)", lambda name: self._variables[name[1]], w) for w in words]

    def start(self):
        self.process = self._network.start(self._host, self._command(), self._variables)

    def output(self):
        return self._network.output(self._host, self._command(), self._variables)

    def passes(self, probe):
        address = self._network.addresses[self._host]
        host = Network.MACHINE
        match self._container[probe]:
            case {"httpGet": {"port": port, "path": path}}:
                get = f"import urllib.request as r; r.urlopen('http://{address}:{port}{path}')"
                command = ["python", "-c", get]
            case {"exec": {"command": command}}:
                host = self._host
        return self._network.run(host, command, {"no_proxy": "*"}).returncode == 0


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_pods_commands_run_the_demo_and_outlast_a_coordinator(tmp_path):
    if not (can_make_namespaces() and shutil.which("etcd") and shutil.which("nft")):
        assert not os.environ.get("CI") or os.geteuid() != 0
        pytest.skip("this needs root on Linux, with unshare, ip, nft and etcd")
    templates = {
        f"{name}-{ordinal}.{spec['serviceName']}": spec["template"]
        for name, spec in SETS.items()
        for ordinal in range(spec["replicas"])
    }
    make_secrets(tmp_path)
    with contextlib.closing(Network(tmp_path, [*templates, "job"])) as network:
        pods = {host: Pod(network, host, templates[host], tmp_path) for host in templates}
        for pod in pods.values():
            pod.start()
        for host, pod in pods.items():
            wait_until(lambda pod=pod: pod.passes("readinessProbe"), 100, network.logs)
            assert "etcd" in host or (pod.passes("startupProbe") and pod.passes("livenessProbe"))

        stranger = (
            "farhand coordinator --store etcds://farhand-etcd-0.farhand-etcd:2379 --store-tls-ca"
        )
        refused = network.run("job", [*stranger.split(), str(tmp_path / "deploy/etcd.pem")], {})
        assert refused.returncode == 1 and "etcd at" in refused.stderr

        logs = {host: tmp_path / f"{host}.log" for host in pods if "coordinator" in host}
        (leader,) = (host for host, log in logs.items() if "leading" in log.read_text())
        pods[leader].process.terminate()
        assert pods[leader].process.wait(15) == 0

        job = Pod(network, "job", OBJECTS["Job", "farhand-digits"]["spec"]["template"], tmp_path)
        assert float(re.search(r"held-out accuracy: (\S+)", job.output())[1]) >= 0.93
