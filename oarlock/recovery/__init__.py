"""Lets the ranks of a job go on when one of them is lost."""
