"""Found only under `python -m oarlock.compat`. It puts oarlock's modules in its own place."""

from oarlock.compat.paddle.modules import install

install()
