"""This package holds the programs that `oarlock bench` and `oarlock doctor` run on each rank."""
