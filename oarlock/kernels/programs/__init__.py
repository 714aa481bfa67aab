"""The programs that `oarlock bench` and `oarlock doctor` run as ranks."""
