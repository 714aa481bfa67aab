"""A pool whose ranks use PyTorch. One job checks everything, because importing it takes long."""

import pytest

pytestmark = [pytest.mark.peers, pytest.mark.timeout(300)]


def test_gloo_and_ddp_go_on_after_errors_interrupts_and_deaths(sandbox):
    source = '''
        import oarlock
        def fails(call, source, kind=oarlock.RankFailed):
            try:
                call(source)
            except kind as error:
                return str(error)
            raise AssertionError(f"this has not failed: {source}")
        def typo_after(source):
            pool.execute(source)  # In the same call, a quicker rank's error could cut this short.
            return fails(pool.execute, "tpyo")
        def check():
            assert pool.run(lambda: total()) == [3, 3]
        SETUP = """
            import os, signal, time, torch, torch.distributed as dist
            from torch.nn.parallel import DistributedDataParallel as DDP
            me = int(os.environ["RANK"])
            def total():
                dist.all_reduce(x := torch.tensor(me + 1.0))
                return x.item()
            def step():
                model.zero_grad()
                ddp(torch.full([2, 2], me + 1.0)).sum().backward()
            model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
            last = model[1]
        """
        pool = oarlock.Pool(2, preload=["torch", "torch._dynamo"])
        pool.execute(SETUP)
        report = fails(pool.execute, "1 / me; dist.init_process_group('gloo')")
        assert report.startswith("rank 0 raised ZeroDivisionError"), report
        pool.execute("dist.init_process_group('gloo'); ddp = DDP(model); step()")

        # The wrapper goes on, although rank 0 is inside a backward pass and has other weights.
        def check_wrapper():
            pool.execute("step(); step(); loss = ddp(torch.eye(2)).sum() * me; loss.backward()")
            first, second = pool.run(lambda: (last.bias.tolist(), last.bias.grad.tolist()))
            assert first == second and first[1] == [3, 3], (first, second)
        for options in "", "static_graph=True":
            pool.execute(f"ddp = DDP(model, {options}); step()")
            mistake = "last.bias.data += me; loss = ddp(torch.eye(2)).sum(); 1 / (1 - me)"
            report = fails(pool.execute, mistake + "; loss.backward()")
            assert report.startswith("rank 1 raised ZeroDivisionError"), report
            assert "victims  rank 0" in report and "make again" not in report, report
            typo_after("with torch.no_grad(): ddp(torch.eye(2))")
            check_wrapper()

        # Nothing would average the gradients of a forward pass from before the error.
        typo_after("loss = ddp(torch.eye(2)).sum()")
        assert "modified by an inplace operation" in fails(pool.execute, "loss.backward()")

        # Nor those of a parameter that was frozen just then, if the wrapper went on without it.
        assert "DDP wrappers" in typo_after("last.bias.requires_grad_(False)")
        pool.execute("last.bias.requires_grad_(True)")
        assert "make it again" in fails(pool.execute, "step()")

        pool.execute("""
            model.unused = torch.nn.Parameter(torch.ones(1))
            ddp = DDP(model, find_unused_parameters=True, gradient_as_bucket_view=True)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
            def train():
                for _ in range(3):
                    step(); step(); optimizer.step()
        """)
        typo_after("train()")
        first, second = pool.run(lambda: train() or last.bias.tolist())
        assert first == second, (first, second)
        print("only the next error leaves the optimizers a step apart", file=sys.stderr, flush=True)
        typo_after("me and optimizer.step()")
        pool.execute("train(); del model.unused; ddp = DDP(model)")

        pool.execute("""
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
            ddp.register_comm_hook(dist.new_group(), allreduce_hook)
        """)
        # A call in which nothing has run is no reason to make anything again.
        fails(pool.pull, "absent")
        fails(pool.execute, "step(")
        report = typo_after("step()")
        assert "make again   PyTorch's subgroups and what uses them; DDP wrappers" in report, report
        assert "make it again" in fails(pool.execute, "step()")
        pool.execute("ddp = DDP(model); step()")

        # Gloo's wait for a message from anyone does not end with its sockets.
        fails(pool.execute, "1 / me; dist.recv(torch.ones(1))")
        pool.execute("x = torch.ones(1); sender = dist.recv(x) if me else dist.send(x, 1)")
        assert pool.pull("sender") == [None, 0]

        report = fails(pool.on(0).execute, "step()")
        assert report.startswith("rank 1 had no part in this call"), report
        check()

        pool.push(caller=os.getpid())
        interrupted = "me and (os.kill(caller, signal.SIGINT) or time.sleep(999)); total()"
        fails(pool.execute, interrupted, KeyboardInterrupt)
        check_wrapper()

        for lost in 1, 0:
            pool.execute("ddp = DDP(model)")
            report = fails(pool.execute, f"me == {lost} and os._exit(5); total()")
            assert report.startswith(f"rank {lost} exited with code 5"), report
            assert pool.run(lambda: "model" in oarlock.namespace()) == [lost != 0, lost != 1]
            assert "make it again" in fails(pool.on(1 - lost).execute, "step()")
            pool.on(lost).execute(SETUP)
            check()
            pool.execute("dist.init_process_group('gloo')")  # A setup cell may be run again.
            assert pool.run(lambda: oarlock.init().all_gather_object(me)) == [[0, 1], [0, 1]]

        # A tensor is the rank's own, even if it is in shared memory here.
        import torch
        shared = torch.zeros(100_000).share_memory_()
        assert pool.run(lambda x: x.add_(1).sum().item(), shared) == [100_000, 100_000]
        assert not shared.any()
    '''
    err = sandbox.python(source).finish(0).err
    assert err.startswith("only the next error")
    assert "weights are drifting apart" in err
    assert len(err.splitlines()) == 2, err


def test_a_rank_is_freed_from_a_wait_that_it_begins_after_the_error(sandbox):
    # The interrupt spares the import, and cannot end the wait in C++ that follows it.
    source = """
        import oarlock
        def set_up():
            assert os.environ["RANK"] == "0"
            import torch.distributed
            torch.distributed.init_process_group("gloo")
        error = oarlock.Pool(2).submit(set_up).exception()
        assert error.rank == 1, error
    """
    sandbox.python(source).finish(0)
