"""A command line that was written for mpirun works, or its flag is named whole with advice."""

import json

import pytest

from oarlock import cli
from oarlock.env.spec import make_spec
from oarlock.errors import SettingError


def plan(flags):
    # `env` reads its flags as `launch` does, and unlike `launch` it can run in this process.
    assert cli.main(["env", "--json", "--device=cpu", *flags.split(), "true", "-l"]) == 0


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-np 3", "-n 3"),
        ("-np 3 --oversubscribe --allow-run-as-root --tag-output --bind-to none", "-n3"),
        ("-np 3 -H a:2,b", "--hosts a:2,b"),
        ("-np 4 -ppn 2 -hosts a,b", "-n 2 --hosts a,b"),
        ("--npernode 2 -host a,b", "-n 2 --hosts a,b"),
        ("-x A=1 -x PATH -x B=2", "--env A=1 --env B=2"),
        ("--mca btl ^tcp -mca pml ob1", "--env OMPI_MCA_btl=^tcp --env OMPI_MCA_pml=ob1"),
        ("--env C=-l -genv A -1 -genv B=2", "--env A=-1 --env B=2 --env C=-l"),
    ],
)
def test_a_flag_works(theirs, ours, capsys):
    plans = []
    for flags in theirs, ours:
        plan(f"--job-id=j --start-port=20000 {flags}")
        plans.append(json.loads(capsys.readouterr().out))
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-map-by node", "-map-by is a flag of mpirun's; ranks are numbered host by host"),
        ("-n 2 --map-by=ppr:2:node", "--map-by is a flag of mpirun's"),
        ("-rankfile ranks", "-rankfile is a flag of mpirun's"),
        ("-tag-output", "-tag-output is a flag of mpirun's; drop it"),
        ("-wdir /tmp", "-wdir is a flag of mpirun's; change to that folder"),
        ("-N 2", "-n counts the ranks of each host"),
        ("-timeout 5", "write it with two dashes, as --timeout"),
        ("-nameserver a", "there is no option -nameserver;"),
        ("--host localhost:2", "is --hosts here"),
        ("-np 3 -H a:2,b:2", "-np 3: the hosts have 4 slots; drop it"),
        ("-np 3 -ppn 2 -H a,b", "the job has 2 hosts, and -np counts the ranks of all"),
        ("-np 3 --nnodes 2 --master a", "-np 3: 2 hosts cannot share that evenly"),
        ("-np 4 --nnodes 1:2 --master a", "an elastic job has no fixed total"),
        ("-np 2000", "limit of 1024"),
        ("--mpi pmi2", "expected auto, pmi (MPICH and Intel MPI), pmix (Open MPI) or none"),
    ],
)
def test_any_other_is_named_whole(flags, message):
    with pytest.raises(SettingError) as caught:
        plan(flags)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("hosts", "n", "warning"),
    [
        ("a:4,b:4", "8", "-n 8 starts that many ranks on each host, 16 in all, but a has 4 slots"),
        ("a:1,b:1", "2", "4 in all, but a has 1 slot"),
        ("a:4,b:4", "4", ""),
        ("a,b", "4", ""),
    ],
)
def test_a_count_beyond_the_slots_gets_a_warning(hosts, n, warning):
    notes = make_spec([("hosts", hosts), ("nprocs", n)], None, {}).notes
    assert len(notes) == bool(warning)
    assert warning in "".join(notes)
