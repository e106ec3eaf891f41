"""The manifests against a real API server, which validates them but runs no pod."""

import asyncio
import json
import re
import shutil
import subprocess

import pytest
import yaml

from rolleval.cli.app import app
from rolleval.cli.flags import run_config
from testkit.clusters import kubernetes_api
from tests.support import ROOT, missing_program

pytestmark = pytest.mark.slow

KUBERNETES = ROOT / "infra" / "kubernetes"
# KubeRay's own definition is in no package. This one takes any RayJob, so its pods are checked apart.
RAY_JOB_STAND_IN = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: rayjobs.ray.io}
spec:
  group: ray.io
  scope: Namespaced
  names: {plural: rayjobs, kind: RayJob}
  versions:
    - name: v1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


@pytest.fixture(scope="module")
def kubectl():
    for program in ("kube-apiserver", "etcd", "kubectl"):
        shutil.which(program) or missing_program(program)
    with kubernetes_api() as command:

        def kubectl(*arguments, text=None):
            options = ["--namespace=evals", "--warnings-as-errors"]
            done = subprocess.run(
                [*command, *options, *arguments], input=text, capture_output=True, text=True, check=False
            )
            assert done.returncode == 0, done.stderr
            return done.stdout

        kubectl("create", "namespace", "evals")
        kubectl("label", "namespace", "evals", "pod-security.kubernetes.io/warn=restricted")
        yield kubectl


def test_the_indexed_job_and_its_merge(kubectl):
    kubectl("apply", "--validate=strict", "--kustomize", KUBERNETES / "indexed-job")
    parts, merge = (
        json.loads(kubectl("get", "job", name, "-o=json"))["spec"] for name in ("rolleval-parts", "rolleval-merge")
    )
    (container,) = parts["template"]["spec"]["containers"]
    assert container["env"][1] == {"name": "PARTS", "value": str(parts["completions"])}
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "1"
    for job in (parts, merge):
        pod = job["template"]["spec"]
        kubectl("get", "configmap", pod["volumes"][0]["configMap"]["name"])
        assert app.parse_args(pod["containers"][0]["args"], exit_on_error=False)[1].kwargs["config"].name == "run.toml"
    assert run_config(KUBERNETES / "config" / "run.toml", {})[0].backend == "vllm"


def test_the_ray_job_and_its_pods(kubectl):
    kubectl("apply", "--filename=-", text=RAY_JOB_STAND_IN)
    kubectl("wait", "--for=condition=established", "crd/rayjobs.ray.io")
    kubectl("apply", "--kustomize", KUBERNETES / "ray")
    cluster = json.loads(kubectl("get", "rayjob", "rolleval", "-o=json"))["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]
    kubectl("get", "configmap", head["spec"]["volumes"][0]["configMap"]["name"])
    for number, template in enumerate([head, cluster["workerGroupSpecs"][0]["template"]]):
        document = {
            "apiVersion": "v1",
            "kind": "PodTemplate",
            "metadata": {"name": f"ray-{number}"},
            "template": template,
        }
        kubectl("apply", "--validate=strict", "--filename=-", text=yaml.safe_dump(document))
        assert template["spec"]["containers"][0]["image"] == "rolleval:0.1.0-gpu"
    assert f"ray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()


def test_the_dockerfile():
    dockerfile = ROOT / "infra" / "Dockerfile"
    stages = dockerfile.read_text().split("\nFROM ")[1:]
    assert len(stages) == 2
    assert all(re.match(r"\S+:v?\d+\.\d+\.\d+", stage) and "\nUSER 10001\n" in stage for stage in stages)
    linter = shutil.which("dockerfile-utils") or missing_program("dockerfile-utils")
    done = subprocess.run([linter, "lint", "--json", dockerfile], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == []


def test_the_roll_has_no_gpu_and_the_worker_may_create_a_parts_gpu_job(kubectl, cli, prefect):
    from prefect import get_client
    from prefect_kubernetes.worker import KubernetesWorkerJobConfiguration

    kubectl("create", "namespace", "rolleval")
    kubectl("label", "namespace", "rolleval", "pod-security.kubernetes.io/warn=restricted")
    kubectl("apply", "--namespace=rolleval", "--validate=strict", "--kustomize", KUBERNETES / "worker")
    options = ["--image=mine:1", "--worker-file=/config/watch.toml", "--json"]
    deployed = cli("deploy", KUBERNETES / "worker" / "watch.toml", *options).json()

    def pod_of(deployment):
        found = json.loads(kubectl("get", "--namespace=rolleval", "deployment", deployment, "-o=json"))
        return found["spec"]["template"]["spec"]

    with get_client(sync_client=True) as client:
        roll = client.read_deployment_by_name("roll/rolling-roll")
        part = client.read_deployment_by_name("part/rolling-part-kubernetes")
        roll_pool = client.read_work_pool(roll.work_pool_name)
    (roll_worker,) = pod_of("rolleval-roll-worker")["containers"]
    (part_worker,) = pod_of("rolleval-worker")["containers"]
    assert deployed["work_pool"] == roll_pool.name
    assert f"--pool {roll_pool.name} --type {roll_pool.type}" in " ".join(roll_worker["args"])
    assert f"--pool {part.work_pool_name} --type kubernetes" in " ".join(part_worker["args"])
    assert "nvidia.com/gpu" not in roll_worker["resources"]["limits"]
    watch_file = roll_pool.base_job_template["job_configuration"]["env"]["ROLLEVAL_WATCH"]
    assert watch_file == f"{roll_worker['volumeMounts'][0]['mountPath']}/watch.toml"

    async def job():
        async with get_client() as client:
            parameters = {"model": "Qwen/Qwen2.5-7B-Instruct", "run_id": "a-run", "part": "1/4"}
            flow_run = await client.create_flow_run_from_deployment(part.id, parameters=parameters)
            pool = await client.read_work_pool(part.work_pool_name)
            made = await KubernetesWorkerJobConfiguration.resolve_for_flow_run(
                flow_run, client=client, work_pool=pool, worker_name="test"
            )
            return made.job_manifest

    manifest = asyncio.run(job())
    # Prefect requires these in the pod, where Kubernetes drops them.
    for stray in ("parallelism", "completions"):
        del manifest["spec"]["template"]["spec"][stray]
    as_worker = ["--namespace=rolleval", "--as=system:serviceaccount:rolleval:rolleval-worker"]
    made = json.loads(
        kubectl("create", *as_worker, "--validate=strict", "--filename=-", "-o=json", text=json.dumps(manifest))
    )
    pod = made["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    assert (container["image"], container["resources"]["limits"]["nvidia.com/gpu"]) == ("mine:1", "1")
    assert {"name": "ROLLEVAL_WATCH", "value": "/config/watch.toml"} in container["env"]
    assert "watch.toml" in kubectl(
        "get", "--namespace=rolleval", "configmap", pod["volumes"][0]["configMap"]["name"], "-o=yaml"
    )
