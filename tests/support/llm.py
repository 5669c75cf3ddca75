"""Real vLLM and SGLang on one CPU thread, and clients that stream tokens from them."""

import itertools
import json
import random
import threading
import time
from dataclasses import dataclass, field

import httpx

from tests.support.environments import ENVS, python
from tests.support.processes import UNMEASURED, Process, answers, free_port, http_client, wait_until

ADMIN_KEY = "admin-key-of-the-tests"

_ENV = {
    **UNMEASURED,
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",  # Or each of its processes compiles all that it imports.
}


class LlmServer(Process):
    """One of scripts/environments.py's LLM servers, such as "vllm-0.36", ready to serve distilgpt2 at `url`.

    `profiler` holds the entries of vLLM's --profiler-config other than its folder, which is `spool`.
    """

    def __init__(self, environment, spool, *flags, profiler=None):
        self.spool, port = spool, free_port()
        self.url = f"http://127.0.0.1:{port}"
        self.http = http_client(self.url)
        flags = ["--served-model-name", "m", "--host", "127.0.0.1", "--port", port, "--dtype", "float32", *flags]
        if environment.startswith("vllm"):
            config = {"profiler": "torch", "torch_profiler_dir": str(spool), **(profiler or {})}
            command, env = _vllm(python(environment), config)
        else:
            command, env = _sglang(python(environment))
        super().__init__([*command, *flags], env=_ENV | env)
        self.wait_until(lambda: answers(self.http, "/health"), timeout=280)


def _vllm(interpreter, config):
    command = [interpreter.with_name("vllm"), "serve", ENVS / "distilgpt2", "--profiler-config", json.dumps(config)]
    command += ["--enforce-eager", "-cc.custom_ops", '["none","+gelu_new"]', "--block-size", 32]
    command += ["--kv-cache-memory-bytes", 500_000_000, "--gpu-memory-utilization", 0.1]
    env = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    return command, env


def _sglang(interpreter):
    command = [interpreter, "-m", "sglang.launch_server", "--model-path", ENVS / "distilgpt2", "--device", "cpu"]
    command += ["--attention-backend", "torch_native", "--max-total-tokens", 8192, "--disable-overlap-schedule"]
    command += ["--enable-metrics", "--admin-api-key", ADMIN_KEY]
    return command, {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1", "TORCHDYNAMO_DISABLE": "1"}


@dataclass
class Stream:
    """When one request was sent and when each of its tokens came, on the wall clock."""

    sent: float
    tokens: list = field(default_factory=list)

    def waits(self):
        """The start and end of each wait for a token."""
        return list(itertools.pairwise([self.sent, *self.tokens]))


class Clients:
    """Clients of an LLM server, each in a thread. Leaving a `with` hangs them all up."""

    def __init__(self, url, seed=0):
        self.streams = []
        self._http = http_client(url, limits=httpx.Limits(max_keepalive_connections=0))
        self._random = random.Random(seed)
        self._done = threading.Event()
        self._threads = []

    def keep_busy(self, count, *, prompt=8, tokens=40, think=0.0):
        """Start clients that each send one request after another. Return once the first has a token."""

        def send_in_turn():
            while not self._done.wait(self._random.uniform(0, 2 * think)):
                self._send(prompt, self._random.randint(tokens * 3 // 4, tokens * 5 // 4), {})

        for _ in range(count):
            self._start(send_in_turn)
        self.wait_for_tokens()
        return self

    def wait_for_tokens(self, streams=1):
        wait_until(lambda: sum(bool(stream.tokens) for stream in self.streams) >= streams, "tokens")

    def send(self, *, prompt=8, tokens=8, **options):
        """Start one request. `options` go into its body."""
        self._start(lambda: self._send(prompt, tokens, options))

    def longest_wait(self, since=0.0):
        return max(end - start for stream in self.streams for start, end in stream.waits() if end > since)

    def gaps(self, start, end):
        """The times between tokens that lie within these times."""
        return [b - a for stream in self.streams for a, b in stream.waits()[1:] if start <= a and b <= end]

    def _start(self, work):
        self._threads.append(threading.Thread(target=work, daemon=True))
        self._threads[-1].start()

    def _send(self, prompt, tokens, options):
        # Random tokens, so that the prefix cache holds none of a prompt.
        body = {"model": "m", "prompt": [random.randrange(300, 20_000) for _ in range(prompt)], "max_tokens": tokens}
        body |= {"stream": True, "ignore_eos": True, "temperature": 0, **options}
        stream = Stream(time.time())
        self.streams.append(stream)
        with self._http.stream("POST", "/v1/completions", json=body) as reply:
            reply.raise_for_status()
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    stream.tokens.append(time.time())
                if self._done.is_set():
                    return

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._done.set()
        for thread in self._threads:
            thread.join(60)
        self._http.close()
