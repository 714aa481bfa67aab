"""Turns a job's options into each rank's variables, and reads those variables back in a rank.

`settings` parses the flags and variables that `options` and `migration` list. `spec.make_spec`
checks them against this machine and returns a `Spec`. `plan.plan` then works out the variables of
every rank, which `parallel.ParallelEnv` reads.
"""
