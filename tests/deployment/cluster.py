"""A real control plane on loopback. Its controllers make the pods, but there is no node to run them."""

import json
import secrets
import ssl
from contextlib import asynccontextmanager

import trustme
import yaml

from tests.deployment.chart import helm
from tests.deployment.stack import Program, output_of
from tests.support.vllm import free_port

_CUSTOM_KINDS = {
    "ScaledObject": "keda.sh/v1alpha1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
}


def _stand_in_definition(kind, api_version):
    """The real ones are not installed, so the server checks only such an object's kind and metadata."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": anything}],
        },
    }


class Cluster:
    def __init__(self, folder, server, token):
        self._folder, self._server = folder, server
        self.admin = self.kubeconfig("admin", token)

    def kubeconfig(self, user, token):
        cluster = {"server": self._server.url, "certificate-authority": str(self._folder / "ca.pem")}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        (path := self._folder / f"{user}.kubeconfig").write_text(json.dumps(config))
        return path

    async def kubectl(self, *words, given=""):
        """Its output. A warning, as from pod security about a Deployment, counts as a rejection."""
        own_files = [f"--kubeconfig={self.admin}", f"--cache-dir={self._folder}/cache"]
        return await output_of("kubectl", *own_files, "--warnings-as-errors", *words, given=given)

    async def install(self, namespace, values):
        """Install the chart, or upgrade it."""
        await helm("upgrade", values, "--install", "--namespace", namespace, kubeconfig=self.admin)

    async def get(self, namespace, kinds):
        return json.loads(await self.kubectl("get", kinds, "--namespace", namespace, "-ojson"))["items"]

    async def apply(self, namespace, manifests):
        await self.kubectl("apply", "--namespace", namespace, "--validate=strict", "-f-", given=manifests)

    async def add_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        await self.apply(name, json.dumps(namespace))


@asynccontextmanager
async def running_cluster(folder):
    authority, token, port = trustme.CA(), secrets.token_hex(), free_port()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        pem := folder / "server.pem"
    )
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    store_url, peer_url = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    store_flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store_url,
        "advertise-client-urls": store_url,
        "listen-peer-urls": peer_url,
        "initial-advertise-peer-urls": peer_url,
        "initial-cluster": f"default={peer_url}",
        "log-level": "error",
    }
    server_flags = {
        "etcd-servers": store_url,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": pem,
        "tls-private-key-file": pem,
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": pem,
        "service-account-signing-key-file": pem,
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    tls = ssl.create_default_context(cafile=folder / "ca.pem")
    async with (
        Program(_command("etcd", store_flags), store_url, "/health"),
        Program(
            _command("kube-apiserver", server_flags), f"https://127.0.0.1:{port}", "/readyz", tls=tls
        ) as server,
    ):
        cluster = Cluster(folder, server, token)
        definitions = [_stand_in_definition(*each) for each in _CUSTOM_KINDS.items()]
        await cluster.apply("default", yaml.safe_dump_all(definitions))
        await cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        async with _controllers(cluster.admin, pem, tls):
            yield cluster


def _controllers(kubeconfig, pem, tls):
    flags = {
        "kubeconfig": kubeconfig,
        "controllers": "deployment,replicaset,statefulset,serviceaccount",
        "leader-elect": "false",
        "bind-address": "127.0.0.1",
        "secure-port": (port := free_port()),
        "tls-cert-file": pem,
        "tls-private-key-file": pem,
    }
    return Program(
        _command("kube-controller-manager", flags), f"https://127.0.0.1:{port}", "/healthz", tls=tls
    )


def _command(program, flags):
    return [program, *(f"--{name}={value}" for name, value in flags.items())]
