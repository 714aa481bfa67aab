"""Puts an agent together for its role. docs/architecture.md has a table of the four roles.

The roles differ in their ClusterClient and in who subscribes to their events, so Agent and Attempt
run the same code for all of them. The code for several hosts is imported only where it is needed,
because every job waits for these imports.
"""

import contextlib
import os
import signal
from functools import partial
from typing import TYPE_CHECKING

from oarlock.env.inherited import TOKEN_VARIABLE
from oarlock.env.kinds import CPU
from oarlock.env.ports import reserved
from oarlock.env.spec import Share, Spec, make_spec
from oarlock.launcher.agent import caller, channels, reporting
from oarlock.launcher.agent.agent import Agent
from oarlock.launcher.agent.recording import Recorder
from oarlock.launcher.agent.sampling import Sampler
from oarlock.launcher.base.children import Children
from oarlock.launcher.base.loop import Loop
from oarlock.launcher.cluster.client import ClusterClient
from oarlock.launcher.description import JobDescription, RemoteStart, register_sources
from oarlock.launcher.events import EventStream, RankOutput
from oarlock.launcher.output.console import UNTAGGED, Console
from oarlock.launcher.output.logs import Logs, prepare_logs
from oarlock.launcher.ranks.process import ProcessFactory
from oarlock.launcher.requests import RequestRouter, SendMoreOutput, Signal, StopRequest
from oarlock.rendezvous import protocol
from oarlock.rendezvous.store.server import StoreServer

if TYPE_CHECKING:
    from oarlock.launcher.cluster.hub_client import HubClient
    from oarlock.launcher.cluster.remote_agents import RemoteAgents
    from oarlock.rendezvous.hub.messages import JobSettings


def build_agent(job: JobDescription, cleanup: contextlib.ExitStack) -> Agent:
    """Raises UsageError if the job cannot start. `cleanup` is closed when the job has ended."""
    if job.caller:
        register_sources(job.caller.sources)
    if job.remote_start:
        return _started_remotely(job, job.remote_start, cleanup)
    spec = _make_spec(job, share=None)
    if spec.is_remote_launcher:
        return _remote_launcher(_Builder(job, spec, cleanup))
    if spec.cluster:
        return _one_of_several(_Builder(job, spec, cleanup, tag=spec.host.name))
    return _alone(_Builder(job, spec, cleanup))


def _make_spec(job: JobDescription, share: Share | None) -> Spec:
    import_path = []
    if job.caller:
        import_path = job.caller.path
    spec = make_spec(job.flags, job.words, os.environ, import_path=import_path, share=share)
    return spec._replace(folder=job.folder)


def _console_class(job: JobDescription) -> type[Console]:
    if job.caller and job.caller.in_notebook:
        from oarlock.launcher.output.notebook import NotebookConsole

        return NotebookConsole
    return Console


class _Builder:
    """Makes the parts that every role has. Each line on the console begins with the `tag`."""

    def __init__(
        self, job: JobDescription, spec: Spec, cleanup: contextlib.ExitStack, tag: str = ""
    ) -> None:
        self.job = job
        self.spec = spec
        self.ports = cleanup.enter_context(reserved(spec))
        self.loop = Loop()
        self.events = EventStream()
        self.requests = RequestRouter()
        self.stop = StopRequest()
        on_closed = partial(self.requests.submit, Signal(signal.SIGPIPE))
        self.console = _console_class(job)(self.loop, on_closed, tag)
        self.logs = Logs(self.loop, prepare_logs(spec), self.events.say, self._on_lines)
        self.recorder: Recorder | None = None
        self.processes = ProcessFactory(self.loop, Children(self.loop), self.console, self.logs)
        self.store = StoreServer(f"ipc://{job.folder}/rendezvous")
        self._writers = [self.logs.writer, *(each.writer for each in self.console.outlets.values())]

    def _on_lines(self, rank: int, data: bytes) -> None:
        if data and rank != UNTAGGED and not self.spec.no_record:
            self.events.emit(RankOutput(rank, data))

    def measure_ranks(self) -> None:
        has_gpus = self.spec.host.inventory.kind != CPU
        self.events.subscribe(Sampler(self.loop, self.events, has_gpus))

    def speak_for_the_job(self, keep_outcome_if_never_joined: bool = True, hosts: int = 1) -> None:
        """Report the job's course and its end to whoever started it, and keep its record.

        `hosts` is how many agents do so for this job.
        """
        self.events.subscribe(reporting.Progress(self.loop, self.console))
        if self.spec.log_dir:
            self.events.subscribe(
                reporting.OutcomeFile(self.logs, self.spec.log_dir, keep_outcome_if_never_joined)
            )
        if self.job.caller:  # spawn() turns a failure into an exception, so no report is printed.
            channel = caller.CallerChannel(self.loop, self.job.caller, self.requests)
            self.events.subscribe(channel)
            self._writers.append(channel.writer)
        else:
            self.events.subscribe(reporting.FinalReport(self.console))
        if self.spec.trace:
            from oarlock.launcher.agent.timeline import Timeline

            self.events.subscribe(Timeline(self.events, self.spec.trace), bulk=True)
        if not self.spec.no_record:
            self.recorder = Recorder(self.loop, self.events, self.job, self.spec, hosts)
            self.events.subscribe(self.recorder, bulk=True)
            self.measure_ranks()
        if self.job.detach_channel is not None:
            self._detach_when_started(self.job.detach_channel)

    def _detach_when_started(self, channel: int) -> None:
        from oarlock.launcher.agent.detaching import Detacher

        if self.spec.no_record and not self.spec.log_dir:
            self.events.say("warning: with --no-record and no --log-dir, the output goes nowhere")
        self.events.subscribe(
            Detacher(self.loop, self.requests, self.console, self.spec, self.recorder, channel)
        )

    def hub_client(
        self,
        token: bytes,
        settings: "JobSettings",
        agents: "RemoteAgents | None" = None,
        started_remotely: bool = False,
    ) -> "HubClient":
        from oarlock.launcher.cluster.hub_client import HubClient

        return HubClient(
            self.loop,
            self.spec,
            self.ports,
            self.store,
            self.events,
            self.requests,
            self.stop,
            token,
            settings,
            agents,
            started_remotely,
        )

    def finish(self, cluster: ClusterClient) -> Agent:
        return Agent(
            self.job,
            self.spec,
            self.loop,
            self.events,
            self.requests,
            self.stop,
            self.processes,
            self.store,
            cluster,
            self._writers,
            self.recorder,
        )


def _alone(parts: _Builder) -> Agent:
    parts.speak_for_the_job()
    cluster = ClusterClient(parts.loop, parts.spec, parts.ports, parts.store, parts.requests)
    return parts.finish(cluster)


def _one_of_several(parts: _Builder) -> Agent:
    from oarlock.launcher.cluster.registration import job_settings
    from oarlock.rendezvous.keys import find_token

    # Hosts may share the log folder, where a refused agent must not write the job's outcome.
    assert parts.spec.cluster
    parts.speak_for_the_job(keep_outcome_if_never_joined=False, hosts=parts.spec.cluster.most)
    return parts.finish(parts.hub_client(find_token(os.environ), job_settings(parts.spec)))


def _remote_launcher(parts: _Builder) -> Agent:
    from oarlock.launcher.cluster.registration import job_settings
    from oarlock.launcher.cluster.remote_agents import RemoteAgents
    from oarlock.rendezvous.keys import find_token, new_token

    # The agents get the token from us, so a new one will do unless the user has set one.
    if TOKEN_VARIABLE in os.environ:
        token = find_token(os.environ)
    else:
        token = new_token().encode()
    parts.speak_for_the_job()
    agents = RemoteAgents(parts.loop, parts.processes, parts.stop, parts.spec, parts.job)
    return parts.finish(parts.hub_client(token, job_settings(parts.spec), agents=agents))


def _started_remotely(
    job: JobDescription, start: RemoteStart, cleanup: contextlib.ExitStack
) -> Agent:
    from oarlock.launcher.agent.forwarding import EventForwarder
    from oarlock.launcher.cluster.request import LaunchRequest

    launch = protocol.decode(start.request, LaunchRequest)
    spec = _make_spec(job, launch.share(os.environ))
    parts = _Builder(job, spec, cleanup, tag=spec.host.name)
    client = parts.hub_client(launch.token, launch.settings, started_remotely=True)
    parts.events.subscribe(reporting.HostMessages(parts.console))
    forwarder = EventForwarder(parts.loop, client.send_to_leader, job.caller)
    parts.events.subscribe(forwarder, bulk=True)
    parts.requests.on_command(SendMoreOutput, forwarder.on_receipt)
    if not spec.no_record:
        parts.measure_ranks()
    channels.follow_requests(parts.loop, start.lifeline, parts.requests)
    return parts.finish(client)
