"""A real Kubernetes API server with its own controllers, and no kubelet."""

import gzip
import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.deploy.rigs.network import network
from tests.deploy.rigs.programs import PATH, ROOT, daemon, require, run
from tests.support.cli import wait_for

CRD = ROOT.parent / "shared/kubernetes/leaderworkersets-crd.yaml.gz"
PORT = 6443


class ApiServer:
    def __init__(self, folder, net, stack):
        self.folder, self.network, self.host = folder, net, net.add_host()
        self.url, self._stack = f"https://{self.host.address}:{PORT}", stack
        self.certificate = folder / "certs/apiserver.crt"
        self.env = {"KUBECONFIG": str(folder / "config"), "PATH": PATH}
        self.env["KUBECACHEDIR"] = str(folder / "cache")
        token = secrets.token_hex(16)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        run("openssl", "genrsa", "-out", folder / "key", "2048")
        self._start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        self.start()
        trust = ssl.create_default_context(cafile=self.certificate)
        headers = {"Authorization": f"Bearer {token}"}
        self.http = httpx.Client(
            base_url=self.url, verify=trust, headers=headers, timeout=60, trust_env=False
        )
        stack.callback(self.http.close)

    def start(self):
        self.process = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--bind-address={self.host.address}",
            f"--advertise-address={self.host.address}",
            f"--secure-port={PORT}",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            f"--cert-dir={self.certificate.parent}",
            f"--token-auth-file={self.folder}/tokens",
            f"--service-account-key-file={self.folder}/key",
            f"--service-account-signing-key-file={self.folder}/key",
            "--service-account-issuer=test",
            "--service-cluster-ip-range=10.78.0.0/16",
        )
        wait_for(lambda: self.kubectl("get", "--raw=/readyz", check=False).returncode == 0, 180)

    def start_controllers(self):
        self._start(
            "kube-controller-manager",
            f"--kubeconfig={self.env['KUBECONFIG']}",
            "--controllers=deployment,replicaset,garbagecollector,serviceaccount",
            "--leader-elect=false",
            "--secure-port=0",
        )

    def kubectl(self, *words, given=None, check=True):
        return run(*self.host.prefix, "kubectl", *words, env=self.env, given=given, check=check)

    def new_namespace(self):
        name = f"n{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        return name

    def _start(self, *words):
        started = daemon([*self.host.prefix, *words], self.folder / f"{words[0]}.log")
        return self._stack.enter_context(started)


@contextmanager
def api_server(folder):
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")
    if not CRD.exists():
        pytest.skip(f"needs the LeaderWorkerSet CRD at {CRD}")
    with network() as net, ExitStack() as stack:
        server = ApiServer(folder, net, stack)
        definition = gzip.decompress(CRD.read_bytes()).decode()
        server.kubectl("apply", "--server-side", "--filename=-", given=definition)
        wait_for(lambda: server.kubectl("get", "leaderworkersets", check=False).returncode == 0)
        server.start_controllers()
        yield server
