"""Calls of every kind on a group, whose values depend on the step so that stale ones show."""

import numpy as np

LENGTHS = 1, 7, 300, 2, 5000, 16, 40, 3
GROWTH = 100  # Now and then, the arrays are so many times as long.


def even_collectives(group, step):
    """Say whether all calls gave the right values."""
    rank, size = group.rank, group.size
    length = LENGTHS[step % 8]
    if step % 97 == 4:
        length *= GROWTH
    ranks = np.arange(size)
    root = step % size
    wait = step % 5 > 0

    def mine(rows=1):
        return np.full((rows, length), step + rank, float)

    def done(result):
        if wait:
            return result
        return result.wait()

    total = step * size + ranks.sum()
    after_reduce = step + rank
    if rank == root:
        after_reduce = total
    results = [
        (done(group.all_reduce(mine(), wait=wait)), total),
        (group.all_reduce(mine(), "max"), step + size - 1),
        (group.broadcast(mine(), root), step + root),
        (done(group.all_gather(mine(), wait=wait)).T, step + ranks),
        (group.reduce_scatter(mine(size)), total),
        (group.all_to_all(mine(size)).T, step + ranks),
        (group.reduce(mine(), root), after_reduce),
        (group.scatter(mine(size), root), step + root),
    ]
    if step % 100 == 7:
        results.append((group.split(0).all_reduce(mine()), total))
    return all((got == wanted).all() for got, wanted in results)


def uneven_collectives(group, step):
    rank, size = group.rank, group.size
    root = step % size

    def block(src, dst):
        return np.full((LENGTHS[(step + src + 3 * dst) % 8] - 1, 2), step + 10 * src + dst)

    mine = [block(rank, dst) for dst in range(size)]
    got = [*group.all_to_all_v(mine), *group.all_gather_v(mine[0]), group.scatter_v(mine, root)]
    wanted = [block(src, dst) for dst in (rank, 0) for src in range(size)] + [block(root, rank)]
    return all(np.array_equal(*pair) for pair in zip(got, wanted, strict=True))


def messages(group, step):
    """Pass two tagged arrays around the ring, and then let one rank hear from all others."""
    rank, size = group.rank, group.size
    right, left = (rank + 1) % size, (rank - 1) % size
    length = 10 * LENGTHS[step % 8]
    sends = [
        group.send(np.full(length, step + rank + tag), right, tag, wait=False) for tag in (1, 2)
    ]
    got = [group.recv(None, left, 2), group.recv(np.empty(length, int), left, 1)]
    is_right = (got[0] == step + left + 2).all() and (got[1] == step + left + 1).all()
    for send in sends:
        send.wait()
    if rank != step % size:
        group.send_object((step, rank), step % size, tag=3)
        return is_right
    for _ in range(size - 1):
        sender = group.probe(tag=3).src
        is_right &= group.recv_object(sender, tag=3) == (step, sender)
    return is_right


ALL = even_collectives, uneven_collectives, messages
