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
