"""The soak breaks real jobs at random moments, and checks that oarlock keeps its promises.

A *trial* is one job and its faults, all of which a seed chooses. The job must outlive each fault
but the last, which ends it. The machine's timing is not seeded, so it may take several tries to
reproduce a violation.

| File | Job |
|---|---|
| `__main__.py`, `results.py` | Run a range of seeds, keep the results, and add them up |
| `trial.py`, `deadline.py` | What all trials do, and how long that may take |
| `stepping.py` | A trial whose job runs one of the `programs/` |
| `starts.py`, `faults.py`, `endings.py` | The ways to start such a job, to harm it and to end it |
| `records.py` | What `ps --all`, `logs`, `report` and `wait` must say after a fault |
| `trials/` | A file for each kind of trial |
"""
