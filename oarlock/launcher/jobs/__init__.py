"""How commands such as `oarlock ps` find running jobs and talk to them."""
