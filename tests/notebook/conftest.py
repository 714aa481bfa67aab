import pytest
from front_end import Kernel
from harness import PATIENCE


@pytest.fixture
def kernel(sandbox):
    kernel = Kernel(sandbox)
    yield kernel
    kernel.close()
    sandbox.survivors(within=PATIENCE)
