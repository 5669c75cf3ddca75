"""One real Kubernetes node: the control plane, a kubelet and containerd, walled off from the machine.

It has its own processes, mounts and network, with no route out, and sees the machine's sysctls and cgroups read-only.
So resource limits are not enforced. It has no kube-proxy and no DNS: reach a pod by its address.
"""

import contextlib
import ctypes
import json
import os
import secrets
import shlex
from pathlib import Path

import psutil

from tests.support import environments, images
from tests.support.environments import program
from tests.support.processes import Process, answers, http_client, listening, run

# The node has the first address of the Services' range, which is the API's. So a pod finds the API with no kube-proxy.
ADDRESS = "10.86.0.1"
_SERVICES, _NETWORK, _FIRST_POD = "10.86.0.0/24", "10.86.0.0/16", "10.86.1.1"
API = f"https://{ADDRESS}"

# The first process of the node's namespaces. All the others end with it, and its mounts go too.
_INIT = f"""
mount --bind -o ro /proc/sys /proc/sys
for cgroup in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET); do
    mount -o remount,bind,ro "$cgroup"
done
for folder in /run /var/lib /var/log; do mount -t tmpfs -o mode=755 node "$folder"; done

# The kubelet tries to set these, and gives up if it cannot. It leaves them alone if they read as it wants.
pretend() {{
    copy=$(mktemp -p /run) && echo "$2" >"$copy" && mount --bind "$copy" "/proc/sys/$1"
}}
pretend vm/overcommit_memory 1
pretend kernel/panic 10
pretend kernel/panic_on_oops 1
mount --make-rshared /

hostname node
ip link set lo up
ip link add pods up type bridge
ip address add {ADDRESS}/16 dev pods
echo walled off
sleep infinity &
wait
"""

_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "volumePluginDir": "/run/volume-plugins",
    "syncFrequency": "5s",  # How soon a changed Secret reaches a pod.
    # Only the API server calls it, inside this network.
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    # The rest keeps it from managing, or minding, the machine.
    "featureGates": {"KubeletInUserNamespace": True},
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "0%"},
    "failSwapOn": False,
    "imageGCHighThresholdPercent": 100,
    "localStorageCapacityIsolation": False,
    "makeIPTablesUtilChains": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
}

_CONTAINERD = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
disable_apparmor = true
disable_cgroup = true
disable_hugetlb_controller = true
restrict_oom_score_adj = true
cni.bin_dir = "{plugins}"
cni.conf_dir = "{folder}/cni"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
containerd.runtimes.runc.options.BinaryName = "{folder}/runc"
"""

_CLONE_NEWNET = 0x40000000


def _join_network(namespace):
    # os.setns came with Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot change network namespace")


class Node:
    """Use it in a `with`. `folder` gets its settings and keys, and `admin_kubeconfig` can do anything."""

    def __init__(self, folder):
        self.folder = folder
        self._token = secrets.token_hex(16)
        self._certificate = folder / "apiserver.crt"
        self.admin_kubeconfig = self.write_kubeconfig(self._token, "default")
        self._processes = []

    def __enter__(self):
        if os.geteuid() != 0:
            environments.lacking("the cluster needs root")
        sandbox = images.archive_of(images.SANDBOX)
        with contextlib.ExitStack() as undo:
            undo.callback(self.__exit__)
            self._wall_off()
            with self.network():
                self._start_control_plane()
                self._start_runtime(sandbox)
                self._start_kubelet()
            undo.pop_all()
        return self

    def __exit__(self, *error):
        self.stop()

    def stop(self):
        for process in self._processes:
            process.kill()

    @contextlib.contextmanager
    def network(self):
        """Put this thread in the node's network, with the sockets, threads and processes that it makes meanwhile."""
        with open("/proc/thread-self/ns/net") as before, open(f"/proc/{self._init}/ns/net") as inside:
            _join_network(inside)
            try:
                yield
            finally:
                _join_network(before)

    def run(self, *command, **options):
        """Run a command on the node, as `processes.run` does."""
        return run(self._inside(command), **options)

    def path(self, path):
        """Where one of the node's own files can be reached from outside."""
        return Path(f"/proc/{self._init}/root{path}")

    def load(self, archive):
        self.run(program("ctr"), "--namespace=k8s.io", "images", "import", archive)

    def write_kubeconfig(self, token, namespace):
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": {"server": API, "certificate-authority": str(self._certificate)}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
            "current-context": "test",
        }
        return self._write(f"kubeconfig-{secrets.token_hex(4)}", json.dumps(config))

    def admin_kubeconfig_in(self, namespace):
        return self.write_kubeconfig(self._token, namespace)

    def _write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    def _inside(self, command):
        return ["nsenter", f"--target={self._init}", "--mount", "--net", "--pid", "--ipc", "--uts", *command]

    def _start(self, name, *flags, env=None):
        self._processes.append(Process(self._inside([program(name), *flags]), env=env))
        return self._processes[-1]

    def _wall_off(self):
        program("ip")
        unshare = ["unshare", "--mount", "--net", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child"]
        # The death signal ends the node even if pytest is killed.
        outer = Process(["setpriv", "--pdeathsig=KILL", *unshare, "sh", "-euc", _INIT])
        self._processes.append(outer)
        outer.wait_for_log("walled off")
        self._init = psutil.Process(outer.pid).children()[0].pid

    def _start_control_plane(self):
        etcd = self._start("etcd", "--data-dir=/var/lib/etcd")
        key = self.folder / "accounts.key"
        run([program("openssl"), "genrsa", "-out", key, "2048"])
        etcd.wait_until(lambda: listening(2379))
        api = self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--secure-port=443",
            f"--advertise-address={ADDRESS}",
            f"--service-cluster-ip-range={_SERVICES}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self._write('tokens.csv', f'{self._token},admin,admin,system:masters')}",
            "--authorization-mode=RBAC",
            "--enable-admission-plugins=PodNodeSelector",
            "--kubelet-preferred-address-types=InternalIP",
            f"--service-account-issuer={API}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        with self._api() as client:
            api.wait_until(lambda: answers(client, "/readyz"))
        alone = [f"--kubeconfig={self.admin_kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-scheduler", *alone)
        self._start(
            "kube-controller-manager",
            *alone,
            f"--root-ca-file={self._certificate}",
            f"--flex-volume-plugin-dir={_KUBELET['volumePluginDir']}",
        )

    def _start_runtime(self, sandbox):
        # Told that it is rootless, runc goes without the cgroups that it cannot write.
        self._write("runc", f'#!/bin/sh\nexec {shlex.quote(str(program("runc")))} --rootless=true "$@"\n').chmod(0o755)
        addresses = {"type": "host-local", "subnet": _NETWORK, "rangeStart": _FIRST_POD}
        bridge = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods", "ipam": addresses}
        self._write("cni/pods.conf", json.dumps(bridge))
        settings = _CONTAINERD.format(sandbox=images.SANDBOX, plugins=program("host-local").parent, folder=self.folder)
        path = f"{program('containerd-shim-runc-v2').parent}{os.pathsep}{os.environ['PATH']}"
        containerd = self._start("containerd", "--config", self._write("containerd.toml", settings), env={"PATH": path})
        containerd.wait_for_log("successfully booted")
        self.load(sandbox)

    def _start_kubelet(self):
        config = self._write("kubelet.json", json.dumps(_KUBELET))
        flags = [f"--config={config}", f"--kubeconfig={self.admin_kubeconfig}", f"--node-ip={ADDRESS}"]
        kubelet = self._start("kubelet", *flags)
        with self._api() as client:
            kubelet.wait_until(lambda: answers(client, "/api/v1/nodes/node"), "the node to register")
            # A new node is tainted until it is ready and the controllers have seen that.
            kubelet.wait_until(lambda: not client.get("/api/v1/nodes/node").json()["spec"].get("taints"))

    def _api(self):
        return http_client(API, verify=False, headers={"Authorization": f"Bearer {self._token}"})
