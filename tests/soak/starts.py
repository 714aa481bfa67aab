"""The ways to start a trial's job. Each returns the harness's `Job`s of the commands that stay."""

from soak.records import JOB_ID

_SPAWNER = """
    import oarlock, runpy
    def run_program():
        runpy.run_path({program!r}, run_name="__main__")
    try:
        oarlock.spawn(run_program, nprocs={nprocs}, **{options})
    except (oarlock.RankFailed, oarlock.JobTimeout) as error:
        sys.exit(error.exit_code)
"""


def arguments(trial):
    """Return what follows `oarlock launch` on each host."""
    flags = []
    for name, value in trial.options.items():
        flag = "--" + name.replace("_", "-")
        flags.append(flag if value is True else f"{flag}={value}")
    return "-n", trial.size // trial.hosts, *flags, trial.program


def over_ssh(sandbox):
    """Return the options for two hosts, whose ssh only runs the remote command on this machine."""
    ssh = sandbox.folder / sandbox.shell('exec sh -c "${@: -1}"', "ssh")
    return {"hosts": "a,b", "ssh": str(ssh), "master": "127.0.0.1"}


def launch(trial):
    return [trial.sandbox.launch(*arguments(trial))]


def detach(trial):
    command = trial.sandbox.launch("--detach", *arguments(trial)).finish(0)
    assert command.out == f"{JOB_ID}\n"
    return []


def spawn(trial):
    nprocs = trial.size // trial.hosts
    source = _SPAWNER.format(program=str(trial.program), nprocs=nprocs, options=trial.options)
    return [trial.sandbox.python(source)]


def by_hand(trial):
    """Start a launcher for each host."""
    trial.options.setdefault("nnodes", trial.hosts)
    trial.options["master"] = f"127.0.0.1:{trial.sandbox.port()}"
    return [one_by_hand(trial, host) for host in range(trial.hosts)]


def one_by_hand(trial, host):
    return trial.sandbox.launch(f"--node-rank={host}", *arguments(trial))
