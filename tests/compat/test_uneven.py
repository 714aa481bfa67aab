"""Paddle's uneven collectives, and how they get on with other calls."""

SOURCE = """
    import numpy as np, oarlock, paddle, paddle.distributed as dist
    dist.init_parallel_env()
    given, out = paddle.to_tensor([10 * rank + 1, 10 * rank + 2]), paddle.zeros([2], "int64")

    # alltoall_single takes no message that was sent to a recv.
    if rank == 0: sending = dist.isend(paddle.to_tensor([777]), 1)
    dist.alltoall_single(out, given, [1, 1], [1, 1])
    print(out.tolist())
    if rank == 1:
        dist.recv(message := paddle.zeros([1], "int64"), 0)
        print(message.tolist())

    # It does not wait without sync_op.
    out = paddle.zeros([2], "int64")
    if rank == 1: await_gate("a")
    task = dist.alltoall_single(out, given, [1, 1], [1, 1], sync_op=False)
    if rank == 0:
        print(task.is_completed())
        open_gate("a")
    print(task.wait(), out.tolist())

    # Paddle's send pairs with oarlock's recv.
    if rank == 0: dist.send(given, 1)
    if rank == 1: print(oarlock.init().recv(np.zeros(2, "int64"), 0))

    # Lists of tensors may be uneven, and objects can be sent.
    blocks = [paddle.full([1 + peer], 10 * rank + peer, "int64") for peer in range(2)]
    out = [paddle.zeros([1 + rank], "int64")] * 2
    dist.alltoall(out, blocks, sync_op=False).wait()
    mine = paddle.zeros([1 + rank], "int64")
    dist.scatter(mine, blocks, src=1)
    scalars, objects = [], [None]
    dist.alltoall(scalars, [paddle.to_tensor(rank)] * 2)
    dist.send_object_list([{"from": rank}], dst=1 - rank)
    dist.recv_object_list(objects, src_in_group=1 - rank)
    print([each.tolist() for each in [*out, mine, *scalars]], objects)
"""


def test_uneven_collectives_and_messages_get_on_with_each_other(sandbox):
    job = sandbox.run(SOURCE, "-m", "oarlock.compat")
    assert job.lines(0) == [
        "[1, 11]",
        "False",
        "True [1, 11]",
        "[[0], [10], [10], 0, 1] [{'from': 1}]",
    ]
    assert job.lines(1) == [
        "[2, 12]",
        "[777]",
        "True [2, 12]",
        "[1 2]",
        "[[1, 1], [11, 11], [11, 11], 0, 1] [{'from': 0}]",
    ]
