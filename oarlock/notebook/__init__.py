"""The IPython magics `%pool` and `%%ranks`. A job's output is the matter of `launcher.notebook`."""
