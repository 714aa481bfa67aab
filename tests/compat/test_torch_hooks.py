"""PyTorch 2.16 attaches hooks to every new group, which fail on one without a backend in C++."""

import pytest


@pytest.mark.peers
def test_pytorchs_native_hooks_reach_only_its_own_groups(sandbox):
    # The PyTorch of the tests is older, so these hooks are made up, and are attached by hand.
    source = """
        import types, torch.distributed as dist
        c10d = dist.distributed_c10d
        hook = types.SimpleNamespace(attach=lambda group, *more: (group, *more))
        c10d.HealthCheckHook = c10d.FlightRecorderHook = hook
        dist.init_process_group("oarlock")
        gloo = dist.new_group(backend="gloo")
        assert c10d.HealthCheckHook.attach(dist.group.WORLD) is None
        assert c10d.FlightRecorderHook.attach(dist.group.WORLD, [0]) is None
        assert c10d.FlightRecorderHook.attach(gloo, [0]) == (gloo, [0])
    """
    sandbox.run(source, n=1)
