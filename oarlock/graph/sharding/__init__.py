"""Turns a serial program with a few annotations into a program for each rank.

1. annotation.py: the user says how some variables are split over a mesh of ranks.
2. completion.py decides how every other variable is split, and how each op works on parts.
3. partition.py writes one rank's program, with the collectives that those decisions need.

No pass knows any particular op. All they know of an op is its rule, which rules.py explains.

Take `y = matmul(x, w)`, whose rule is (m, k), (k, n) -> (m, n) with k summed, on two ranks:

    annotation              the split factor   each rank's program
    the rows of x           m                  computes half of y's rows
    the columns of w        n                  computes half of y's columns
    the rows of w           k                  takes half of x's columns, and all-reduces y
"""
