"""Scripts that could end with wrong weights, and with no word of it. They must not."""

import re

import pytest
from recovery_scripts import needs, run

pytestmark = pytest.mark.heavy


def test_an_update_of_a_few_elements_is_not_applied_twice(sandbox):
    source = """
        def train(state):
            group = oarlock.init()
            print("from", state.step)
            while state.step < 6:
                state.table[7 + state.step] += 1
                if state.step == 3:
                    fail_once(1)
                group.barrier()
                state.step += 1
            print(state.table.sum())
        oarlock.recover(train, table=np.zeros(100_000), step=0)
    """
    assert run(sandbox, source).lines(0) == ["from 0", "from 3", "6.0"]


def test_a_new_rank_overwrites_only_what_the_script_changes_in_place(sandbox):
    source = """
        def step(state, group):
            group.barrier()
            state.w = state.w + 1
            state.moments["first"] = state.moments["first"] + 2
            state.moments["second"] = state.moments["second"] + 3
        def train_and_print(state):
            train(state)
            print(first_weights, state.w, *state.moments.values())
        first_weights = np.zeros(1)
        moments = dict.fromkeys(["first", "second"], np.zeros(1))
        oarlock.recover(train_and_print, w=first_weights, moments=moments, step=0)
    """
    assert run(sandbox, source).lines(1) == ["from 0", "from 3", "[0.] [6.] [12.] [18.]"]


@pytest.mark.parametrize(
    "change",
    ["state.w[1 + rank] += 1", "state.w += (1 + rank) * (state.step == 2)"],
    ids=["with equal sums", "after the last comparison"],
)
def test_a_single_survivor_does_not_give_away_its_shard(sandbox, change):
    source = f"""
        def step(state, group):
            group.barrier()
            {change}
        oarlock.recover(train, w=np.zeros(100_000), step=0)
    """
    job = run(sandbox, source)
    assert job.lines(1) == ["from 0", "from 0"]
    assert re.search("all ranks restart, as .*state.w", job.err)


def test_a_new_rank_trains_the_layers_that_the_others_train(sandbox):
    source = """
        from oarlock import train as ot
        ot.seed(0)
        model = ot.nn.Linear(1, 1)
        model.bias.trainable = False
        def step(state, group):
            group.barrier()
            if state.step == 1:
                model.bias.trainable = True
        oarlock.recover(train, model=model, step=0)
        print(model.bias.trainable)
    """
    assert run(sandbox, source).lines(1) == ["from 0", "from 3", "True"]


@needs("torch")
@pytest.mark.peers
@pytest.mark.timeout(300)
class TestPyTorch:
    START = """
        import torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel
        torch.manual_seed(0)
        dist.init_process_group("gloo")
    """

    def run(self, sandbox, source):
        return run(sandbox, self.START + source, "--max-restarts=2", "--preload=torch")

    def test_an_embedding_is_undone_with_its_optimizer(self, sandbox):
        source = """
        model = torch.nn.Embedding.from_pretrained(torch.zeros(100_000, 1), freeze=False)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        def train(state):
            print("from", state.step)
            while state.step < 6:
                optimizer.zero_grad()
                model(torch.tensor(7)).backward()
                optimizer.step()
                if state.step == 3:
                    fail_once(1)
                dist.barrier()
                state.step += 1
        oarlock.recover(train, model=model, optimizer=optimizer, step=0)
        print(model.weight.sum().item())
        """
        assert self.run(sandbox, source).lines(1) == ["from 0", "from 3", "-6.0"]

    def test_gradients_that_add_up_are_not_lost_without_an_optimizer(self, sandbox):
        source = """
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        def train(state):
            ddp = DistributedDataParallel(model)
            optimizer = torch.optim.SGD(model.parameters(), 1)
            while state.step < 6:
                if state.step == 3:
                    fail_once(1)
                ddp(torch.ones(1)).backward()
                if state.step % 2:
                    optimizer.step()
                    optimizer.zero_grad()
                state.step += 1
        oarlock.recover(train, model=model, step=0)
        print(model.weight.item())
        """
        job = self.run(sandbox, source)
        assert job.lines(1) == ["-6.0"]
        assert "put the optimizer into the state" in job.err

    def test_a_scheduler_that_steps_after_the_commit_loses_no_step(self, sandbox):
        source = """
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        def train(state):
            while state.step < 6:
                if state.step == 2:
                    fail_once(1)
                dist.barrier()
                optimizer.step()
                rates.append(optimizer.param_groups[0]["lr"])
                state.step += 1
                if state.step % 2 == 0:
                    scheduler.step()
            fail_once(0, "end")
        rates = []
        oarlock.recover(train, optimizer=optimizer, scheduler=scheduler, rates=rates, step=0)
        print(rates, scheduler.last_epoch)
        """
        job = self.run(sandbox, source)
        assert job.lines(0) == job.lines(1) == ["[1, 1, 0.5, 0.5, 0.25, 0.25] 3"]
        assert re.findall(r"going on from step (\d)", job.err) == ["2", "6"]

    def test_an_update_after_the_commit_restarts_all_ranks(self, sandbox):
        source = """
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1)
        def train(state):
            ddp = DistributedDataParallel(model)
            while state.step < 10:
                if state.step == 7:
                    fail_once(1)
                ddp(torch.ones(1)).backward()
                state.step += 1
                if state.step % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
        oarlock.recover(train, model=model, optimizer=optimizer, step=0)
        print(model.weight.item())
        """
        job = self.run(sandbox, source)
        assert job.lines(1) == ["-10.0"]
        assert "the optimizer steps after state.step is assigned" in job.err

    def test_a_data_loader_leaves_a_steps_random_numbers_alone(self, sandbox):
        source = """
        import itertools
        loader = torch.utils.data.DataLoader(range(6), num_workers=1)
        def train(state):
            for batch in itertools.islice(loader, state.step, None):
                print(int(batch), torch.rand(1).item())
                if state.step == 3:
                    fail_once(1)
                dist.barrier()
                state.step += 1
        oarlock.recover(train, step=0)
        """
        lines = self.run(sandbox, source).lines(1)
        assert lines[3] == lines[4]
        assert len(set(lines)) == len(lines) - 1 == 6


@needs("paddle")
@pytest.mark.peers
@pytest.mark.timeout(300)
def test_paddles_gradients_that_add_up_are_not_lost(sandbox):
    source = """
        import paddle, paddle.distributed as dist
        model = paddle.nn.Linear(1, 1)
        model.weight.set_value(np.zeros((1, 1), "float32"))
        optimizer = paddle.optimizer.SGD(1.0, model.parameters())
        def train(state):
            dist.init_parallel_env()
            while state.step < 6:
                if state.step == 3:
                    fail_once(1)
                model(paddle.ones([1, 1])).backward()
                dist.all_reduce(paddle.ones([1]))
                if state.step % 2:
                    optimizer.step()
                    optimizer.clear_grad()
                state.step += 1
        oarlock.recover(train, model=model, optimizer=optimizer, step=0)
        print(model.weight.item())
    """
    job = run(sandbox, source, "--max-restarts=1", "--preload=paddle")
    assert job.lines(1)[-1] == "-6.0"
    assert "going on from step 2" in job.err
