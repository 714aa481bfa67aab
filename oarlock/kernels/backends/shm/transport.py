"""The transport of the backends that have shared memory."""

from oarlock.kernels.backends.transport import StreamTransport


class SharedMemoryTransport(StreamTransport):
    pass
