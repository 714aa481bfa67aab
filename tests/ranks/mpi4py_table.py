"""mpi4py_table.py BACKEND: under mpiexec, checks the table in docs/migrating.md against mpi4py."""

import sys

import numpy as np
from mpi4py import MPI

import oarlock

mpi = MPI.COMM_WORLD
comm = oarlock.init(sys.argv[1])
rank, size = mpi.Get_rank(), mpi.Get_size()
after, before = (rank + 1) % size, (rank - 1) % size
x = np.arange(2.0 * size).reshape(size, 2) + 100 * rank


def filled(call, source, shape, **options):
    """Return the array that a call of mpi4py fills."""
    result = np.zeros(shape)
    call(source, result, **options)
    return result


def same(ours, theirs):
    assert np.array_equal(ours, theirs), (ours, theirs)


assert (comm.rank, comm.size, comm.barrier()) == (rank, size, mpi.Barrier())
same(comm.all_reduce(x.copy(), "max"), filled(mpi.Allreduce, x, x.shape, op=MPI.MAX))
reduced = comm.reduce(x.copy(), 1, "max"), filled(mpi.Reduce, x, x.shape, op=MPI.MAX, root=1)
copy = x.copy()
mpi.Bcast(copy, 1)
same(comm.broadcast(x.copy(), 1), copy)
same(comm.all_gather(x), filled(mpi.Allgather, x, (size, *x.shape)))
gathered = comm.gather(x, 1), filled(mpi.Gather, x, (size, *x.shape), root=1)
same(comm.scatter(x, 1)[0], filled(mpi.Scatter, x, 2, root=1))
same(comm.all_to_all(x), filled(mpi.Alltoall, x, x.shape))
same(comm.reduce_scatter(x)[0], filled(mpi.Reduce_scatter_block, x, 2))

counts = list(range(size))
mine, everyones = x[:rank, 0].copy(), np.zeros(sum(counts))
mpi.Allgatherv(mine, [everyones, counts])
same(np.concatenate(comm.all_gather_v(mine)), everyones)
everyones = np.zeros(sum(counts))
mpi.Gatherv(mine, [everyones, counts], root=1)
gathered_v = comm.gather_v(mine, 1)
if rank == 1:
    same(*reduced)
    same(*gathered)
    same(np.concatenate(gathered_v), everyones)
blocks = [x[:count, 1] for count in counts]
joined = [np.concatenate(blocks), counts]
same(comm.scatter_v(blocks, 1), filled(mpi.Scatterv, joined, rank, root=1))
everyones = np.zeros(rank * size)
mpi.Alltoallv(joined, [everyones, [rank] * size])
same(np.concatenate(comm.all_to_all_v(blocks)), everyones)

for tag in 3, 4:
    mpi.Send(x + tag, after, tag)
    comm.send(x + tag, after, tag)
mpi.Recv(copy, before, 4)
same(comm.recv(np.empty_like(x), before, 4), copy)
status = MPI.Status()
mpi.Probe(MPI.ANY_SOURCE, MPI.ANY_TAG, status)
ours = comm.probe(tag=None)
assert (ours.src, ours.tag) == (status.source, status.tag)
assert np.prod(ours.shape) == status.Get_count(MPI.DOUBLE)
mpi.Recv(copy, MPI.ANY_SOURCE, 3)
same(comm.recv(tag=3), copy)

request, task = mpi.Iallreduce(x, copy), comm.all_reduce(x.copy(), wait=False)
request.Wait()
same(task.wait(), copy)
assert task.done() == request.Test()
mpi.Sendrecv(x, after, recvbuf=copy, source=before)
sending = comm.send(x, after, wait=False)
same(comm.recv(np.empty_like(x), before), copy)
sending.wait()

obj = {"from": rank}
objs = [(rank, other) for other in range(size)]
mpi.send(obj, after, 5)
comm.send_object(obj, after, 5)
assert comm.recv_object(before, 5) == mpi.recv(source=before, tag=5)
assert comm.broadcast_object(obj, 1) == mpi.bcast(obj, 1)
assert comm.all_gather_object(obj) == mpi.allgather(obj)
assert comm.gather_object(obj, 1) == mpi.gather(obj, 1)
assert comm.scatter_object(objs, 1) == mpi.scatter(objs, 1)
assert comm.all_reduce(np.array(rank + 0.5)).item() == mpi.allreduce(rank + 0.5)
assert comm.all_reduce(np.array(int(True))).item() == mpi.allreduce(True)

for ours, theirs in (
    (comm.split(rank % 2, -rank), mpi.Split(rank % 2, -rank)),
    (comm.split(0), mpi.Dup()),
):
    assert (ours.rank, ours.size) == (theirs.rank, theirs.size)
assert (comm.split(None), mpi.Split(MPI.UNDEFINED)) == (None, MPI.COMM_NULL)
print("all rows match on", comm.backend, flush=True)
