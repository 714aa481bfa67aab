"""Datasets that are read from text files through a shell command, as Paddle's are.

    file -> pipe command -> slots.py -> readers.py -> datasets.py -> Executor.train_from_dataset

The pipe command is usually a Python program that uses generators.py.
"""
