"""What `import paddle` gives under `python -m oarlock.compat`."""
