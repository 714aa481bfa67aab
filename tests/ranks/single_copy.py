"""single_copy.py [readv] [writev]: sends long arrays while rank 1 may not make those system calls.

Each rank prints whether it has tried a forbidden call.
"""

import ctypes
import os
import signal
import struct
import sys

import numpy as np

import oarlock

FIRST_NUMBER = {"x86_64": 310, "aarch64": 270}[os.uname().machine]
NUMBERS = {"readv": FIRST_NUMBER, "writev": FIRST_NUMBER + 1}


def forbid(number):
    """Have a system call raise SIGSYS and do nothing, with a seccomp filter."""
    load_number, jump_if_equal, finish, trap, allow = 0x20, 0x15, 0x06, 0x30000, 0x7FFF0000
    steps = [(load_number, 0, 0, 0), (jump_if_equal, 0, 1, number)]
    steps += [(finish, 0, 0, trap), (finish, 0, 0, allow)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    prctl = ctypes.CDLL(None).prctl
    no_new_privileges, set_seccomp = 38, 22
    assert prctl(no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert prctl(set_seccomp, ctypes.c_ulong(2), program) == 0


group = oarlock.init("shm", timeout=120)
attempts = []
signal.signal(signal.SIGSYS, lambda *_: attempts.append(1))
for name in sys.argv[1:] if group.rank == 1 else ():
    forbid(NUMBERS[name])

expected = np.arange(5_000_001)
for length in 2_200_001, expected.size:
    for src in 0, 1:
        if group.rank == src:
            group.send(expected[-length:], 1 - src)
            group.send(expected[-length:], 1 - src)
            group.send(expected[:1], 1 - src)
            continue
        assert np.array_equal(group.recv(np.zeros(length, int), src), expected[-length:])
        try:  # This one is thrown away in pieces, so no offer fits.
            group.recv(np.zeros(1, int), src)
        except oarlock.CollectiveMismatch:
            assert group.recv(None, src).tolist() == [0]
print("tried" if attempts else "did not try")
