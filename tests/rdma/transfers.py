"""Pairs of real servers over software RoCE. guest.sh runs this in the virtual machine, where it has made rxe0."""

import hashlib
import json
import os
import random
import secrets
import signal
import subprocess
import sys
import unittest
import urllib.request
from pathlib import Path

SECRET = secrets.token_hex(16)
TOKEN_BYTES = 2048
# Several chunks, and a last one that is not full.
TOKENS = 1100
ADDRESS = "192.0.2.1"
TRUSTED = "--trusted-links=rdma"


def shell(script):
    return subprocess.run(["bash", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def rdma_packets():
    return sum(int(path.read_text()) for path in Path("/sys/class/infiniband").glob("*/ports/1/hw_counters/rcvd_pkts"))


class Server:
    """In PID and IPC namespaces of its own it can neither map its peer's pool nor share memory, as on another host."""

    def __init__(self, role, *flags, apart=True, **variables):
        command = [os.environ["KVFERRY"], "serve", f"--role={role}", "--model=layers=4,kv_heads=2,head_size=64"]
        command += ["--cache-size=64MiB", f"--listen={ADDRESS}:0", "--http=127.0.0.1:0", "--log-level=warning"]
        # An emulated machine is slow, and RDMA is given up after half of the peer timeout.
        command += ["--lanes=2", "--peer-timeout=1min", "--timeout=2min", *flags]
        if apart:
            command = ["unshare", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc", *command]
        environment = {**os.environ, "KVFERRY_SECRET": SECRET, **variables}
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, env=environment)
        with self.process.stdout as output:
            ready = json.loads(output.readline())
        self.http, self.listen = ready["http"], ready["listen"]
        pid = self.process.pid
        self.pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text()) if apart else pid

    def stop(self):
        if self.process.poll() is None:
            os.kill(self.pid, signal.SIGTERM)
        return self.process.wait(60)

    def call(self, method, route, body=None):
        token = hashlib.sha256(f"kvferry-http:{SECRET}".encode()).hexdigest()
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        url = f"http://{self.http}/v1/{route}"
        request = urllib.request.Request(url, data, {"Authorization": f"Bearer {token}"}, method=method)
        with urllib.request.urlopen(request, timeout=120) as reply:
            return reply.read()

    def ask(self, method, route, body=None):
        return json.loads(self.call(method, route, body))


class Transfers(unittest.TestCase):
    def start(self, role, *flags, **options):
        server = Server(role, *flags, **options)
        self.addCleanup(lambda: self.check_exit(server))
        return server

    def check_exit(self, server):
        assert server.stop() == 0

    def pair(self, *flags, **options):
        return self.start("context", *flags, **options), self.start("generation", *flags, **options)

    def add_device(self, number):
        """An RDMA device on an interface of its own, which is joined to no other."""
        shell(f"""ip link add fabric{number} mtu 4200 type dummy
                  ip address add 198.51.100.{number}/32 dev fabric{number}
                  ip link set fabric{number} up
                  rdma link add rxe{number} type rxe netdev fabric{number}""")
        self.addCleanup(shell, f"rdma link delete rxe{number}; ip link delete fabric{number}")

    def move(self, context, generation, link, *, encrypted):
        """Compares every byte, and the link that is named with the devices' counters. Returns the route's reason."""
        data = random.randbytes(TOKENS * TOKEN_BYTES)
        source = context.ask("POST", "sequences", {"num_tokens": TOKENS})["id"]
        context.ask("PUT", f"sequences/{source}/kv", data)
        ticket = context.ask("POST", f"sequences/{source}/offer", {"delete_when_done": True, "lease": "2min"})["ticket"]
        before = rdma_packets()
        copy = generation.ask("POST", "fetches", {"tickets": [ticket]})["id"]
        result = generation.ask("GET", f"sequences/{copy}?wait=100s")
        assert result["state"] == "ready", result
        assert generation.call("GET", f"sequences/{copy}/kv") == data
        generation.ask("DELETE", f"sequences/{copy}")
        route = result["fetch"]
        assert (route["link"], route["encrypted"]) == (link, encrypted), route
        assert (rdma_packets() - before >= len(data) // 4096) == (link == "rdma"), route
        return route["reason"]

    def test_a_secret_encrypts_rdma_and_the_reason_names_the_option_that_would_not(self):
        pair = self.pair()
        for _ in range(3):
            reason = self.move(*pair, "rdma", encrypted=True)
            assert "--trusted-links rdma" in reason, reason

    def test_trusted_rdma_goes_in_clear(self):
        pair = self.pair(TRUSTED, "--checksum")
        for _ in range(3):
            reason = self.move(*pair, "rdma", encrypted=False)
            assert "UCX" not in reason, reason

    def test_trust_at_one_end_is_not_enough(self):
        self.move(self.start("context", TRUSTED), self.start("generation"), "rdma", encrypted=True)

    def test_only_the_control_port_and_the_api_listen(self):
        pair = self.pair()
        self.move(*pair, "rdma", encrypted=True)
        listeners = {line.split()[3] for line in shell("ss -Hltn").splitlines()}
        assert listeners == {address for server in pair for address in (server.listen, server.http)}

    def test_a_restarted_sender_is_reached_over_rdma_again(self):
        context, generation = Server("context"), self.start("generation")
        try:
            self.move(context, generation, "rdma", encrypted=True)
        finally:
            os.kill(context.pid, signal.SIGKILL)
            context.process.wait(60)
        self.move(self.start("context", f"--listen={context.listen}"), generation, "rdma", encrypted=True)

    def test_devices_with_no_route_step_down_to_tcp_which_is_not_trusted(self):
        self.add_device(1)
        context = self.start("context", TRUSTED, "--data-interface=rxe0:1")
        generation = self.start("generation", TRUSTED, "--data-interface=rxe1:1")
        for _ in range(2):
            reason = self.move(context, generation, "tcp", encrypted=True)
            assert "UCX failed" in reason, reason

    def test_an_end_with_no_device_gets_tcp(self):
        pair = self.start("context", UCX_NET_DEVICES="none"), self.start("generation")
        reason = self.move(*pair, "tcp", encrypted=True)
        assert "no RDMA device at the sending end" in reason, reason

    def test_datagrams_alone_carry_the_cache_without_reads(self):
        reason = self.move(*self.pair(UCX_TLS="ud"), "rdma", encrypted=True)
        assert "cannot use RDMA reads" in reason, reason

    def test_one_host_can_be_told_to_go_through_its_device(self):
        pair = self.pair(TRUSTED, "--require-links=rdma", apart=False, UCX_TLS="^sm,dc_mlx5")
        self.move(*pair, "rdma", encrypted=False)

    def test_a_peer_that_asks_for_ucx_gets_rdma(self):
        self.move(self.start("context"), self.start("generation", "--path=ucx"), "rdma", encrypted=True)


if __name__ == "__main__":
    result = unittest.main(exit=False).result
    sys.exit(0 if result.wasSuccessful() and result.testsRun > 0 else 1)
