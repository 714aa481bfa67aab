"""`import paddle` finds this package under `python -m oarlock.compat`, and nowhere else.

Importing the package replaces it in `sys.modules` with oarlock's versions of Paddle's modules.
"""

from oarlock.compat.paddle.modules import install

install()
