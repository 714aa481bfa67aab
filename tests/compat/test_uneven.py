"""Paddle's alltoall_single with split sizes, and how it gets on with other calls."""

START = """
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        given, out = paddle.to_tensor([10 * rank + 1, 10 * rank + 2]), paddle.zeros([2], "int64")
"""


def run(sandbox, source):
    script = sandbox.script(START + source)
    return sandbox.oarlock("launch", "-n", 2, "-m", "oarlock.compat", script)


def test_it_takes_no_message_that_was_sent_to_a_recv(sandbox):
    source = """
        if rank == 0: sending = dist.isend(paddle.to_tensor([777]), 1)
        dist.alltoall_single(out, given, [1, 1], [1, 1])
        print(out.tolist())
        if rank == 1:
            dist.recv(message := paddle.zeros([1], "int64"), 0)
            print(message.tolist())
    """
    job = run(sandbox, source)
    assert job.lines(0) == ["[1, 11]"]
    assert job.lines(1) == ["[2, 12]", "[777]"]


def test_it_does_not_wait_without_sync_op(sandbox):
    source = """
        if rank == 1: await_gate("a")
        task = dist.alltoall_single(out, given, [1, 1], [1, 1], sync_op=False)
        if rank == 0:
            print(task.is_completed())
            open_gate("a")
        print(task.wait(), out.tolist())
    """
    assert run(sandbox, source).lines(0) == ["False", "True [1, 11]"]


def test_paddles_send_pairs_with_oarlocks_recv(sandbox):
    source = """
        import numpy as np, oarlock
        if rank == 0: dist.send(given, 1)
        if rank == 1: print(oarlock.init().recv(np.zeros(2, "int64"), 0))
    """
    assert run(sandbox, source).lines(1) == ["[1 2]"]


def test_lists_of_tensors_may_be_uneven_and_objects_can_be_sent(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        dist.init_parallel_env()
        rank = dist.get_rank()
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
    job = sandbox.oarlock("launch", "-n", 2, "-m", "oarlock.compat", sandbox.script(source))
    assert job.lines(0) == ["[[0], [10], [10], 0, 1] [{'from': 1}]"]
    assert job.lines(1) == ["[[1, 1], [11, 11], [11, 11], 0, 1] [{'from': 0}]"]
