"""A real kube-apiserver and etcd on loopback. There is no controller and no node, so no pod runs."""

import asyncio
import json
import secrets
import ssl
from contextlib import asynccontextmanager

import trustme

from tests.deployment.stack import Program
from tests.support.vllm import free_port

# KEDA is not installed, so the server checks only the name, kind and metadata of a ScaledObject.
_SCALED_OBJECTS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties: {spec: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


class Rejected(Exception):
    pass


class Cluster:
    def __init__(self, folder, server, token):
        self._folder, self._server = folder, server
        self._admin = self.kubeconfig("admin", token)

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
        own_files = [f"--kubeconfig={self._admin}", f"--cache-dir={self._folder}/cache"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), asyncio.subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            "kubectl", *own_files, "--warnings-as-errors", *map(str, words), env=self._server.env, **pipes
        )
        output, errors = await process.communicate(given.encode())
        if process.returncode:
            raise Rejected(errors.decode())
        return output.decode()

    async def apply(self, namespace, manifests):
        await self.kubectl("apply", "--namespace", namespace, "--validate=strict", "-f-", given=manifests)

    async def add_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        await self.apply(name, json.dumps(namespace))
        await self.kubectl("create", "serviceaccount", "default", "--namespace", name)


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
        await cluster.apply("default", _SCALED_OBJECTS)
        await cluster.kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh")
        yield cluster


def _command(program, flags):
    return [program, *(f"--{name}={value}" for name, value in flags.items())]
