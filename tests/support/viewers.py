"""Real TensorBoards, and the questions that their profile plugin answers."""

import gzip
import json
from urllib.parse import urlencode

from tests.support import environments
from tests.support.processes import Process, answers, free_port, http_client

PLUGIN = "/data/plugin/profile"


class TensorBoard(Process):
    """A command that serves TensorBoard on `port`, ready to answer. `old` is for plugins 2.2 and 2.3."""

    def __init__(self, command, port, *, old=False, cwd=None, prefix="", env=None):
        self._old = old
        self.url = f"http://127.0.0.1:{port}{prefix}"
        self.http = http_client(self.url)
        super().__init__(command, cwd=cwd, env={"TF_CPP_MIN_LOG_LEVEL": "2", **(env or {})})
        self.wait_until(lambda: answers(self.http, "/data/environment"))

    def _get(self, route, **query):
        reply = self.http.get(f"{PLUGIN}/{route}", params=query)
        assert reply.status_code == 200, f"{reply.url}: {reply.status_code} {reply.text[:500]}\n{self.log[-3000:]}"
        body = reply.content
        return json.loads(gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body)

    def runs(self):
        return sorted(self._get("tools" if self._old else "runs"))

    def tools(self, run):
        """The tools in a run's menu; none if the run is not listed."""
        if run not in self.runs():
            return []
        return self._get("tools")[run] if self._old else self._get("run_tools", run=run)

    def trace_tool(self, run):
        """What this TensorBoard calls the run's trace viewer, or None if the menu has none."""
        return next((tool for tool in self.tools(run) if tool.startswith("trace_viewer")), None)

    def wait_for_trace(self, run):
        """Return once the run has a trace viewer, as it would after a reload."""
        self.wait_until(lambda: self.trace_tool(run), f"the trace viewer of {run}", timeout=60)

    def _needed_trace_tool(self, run):
        tool = self.trace_tool(run)
        assert tool, f"{run} has no trace viewer. Runs: {self.runs()}. Tools: {self.tools(run)}"
        return tool

    def hosts(self, run):
        """The hosts that the trace viewer offers."""
        hosts = self._get("hosts", run=run, tag=self._needed_trace_tool(run))
        return sorted(host["hostname"] if isinstance(host, dict) else host for host in hosts)

    def _trace_query(self, run, host):
        if host is None:
            (host,) = self.hosts(run)
        return {"run": run, "tag": self._needed_trace_tool(run), "host": host}

    def trace_events(self, run, host=None):
        """Every Chrome event that the trace viewer is served. `host` can be left out of a run that has one."""
        return self._get("data", **self._trace_query(run, host), resolution=0)["traceEvents"]

    def spans(self, run, host=None, name=None):
        """The events that have a duration, or those of one name."""
        events = self.trace_events(run, host)
        return [event for event in events if event.get("ph") == "X" and name in (None, event.get("name"))]

    def requests(self, run, host=None):
        """The span of each request to an example worker of any generation."""
        # TensorFlow 2.3 gives each SessionRun a step name, which is its number, and the viewer shows that instead.
        spans = self.spans(run, host)
        return [span for span in spans if span["name"] in ("SessionRun", "predict") or span["name"].isdigit()]

    def trace_url(self, run, host=None):
        """The page that draws the timeline."""
        return f"{self.url}{PLUGIN}/index.html?{urlencode(self._trace_query(run, host))}"

    def press_capture(self, address, duration_ms=1000):
        """Do what the Capture Profile button does, and return its answer."""
        levels = {"host_tracer_level": 2, "device_tracer_level": 1, "python_tracer_level": 0}
        form = {"is_tpu_name": "false", "worker_list": "", "num_retry": 3, "delay": 0}
        return self._get("capture_profile", service_addr=address, duration=duration_ms, **form, **levels)

    def kill(self):
        self.http.close()
        return super().kill()


class Viewer(TensorBoard):
    """The TensorBoard of one of `environments.TENSORFLOWS`. A relative `logdir` is taken from `cwd`."""

    def __init__(self, logdir, generation="tf-newest", *, cwd=None):
        port = free_port()
        command = [environments.python(generation), "-m", "tensorboard.main", "--logdir", logdir]
        command += ["--host", "127.0.0.1", "--port", port, "--reload_interval", "1"]
        super().__init__(command, port, old=generation in ("tf-2.2", "tf-2.3"), cwd=cwd)


class TabViewer(TensorBoard):
    """TensorBoard as the `viewer` extra installs it, with profsync's tab, under a `--path_prefix`."""

    def __init__(self, logdir, *, prefix="/team/board", env=None):
        port = free_port()
        command = [environments.python("viewer"), "-m", "tensorboard.main", "--logdir", logdir, "--load_fast=false"]
        command += ["--host", "127.0.0.1", "--port", port, "--path_prefix", prefix]
        super().__init__(command, port, prefix=prefix, env=env)
        self.tab = f"{self.url}/data/plugin/profsync"
