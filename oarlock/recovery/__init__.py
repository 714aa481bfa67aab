"""`oarlock.recover`, and the means by which a rank outlives its attempt. Start with `api.py`.

| Files | Their job |
|---|---|
| `api.py`, `state.py` | What the user sees, and the loop that calls the user's function again |
| `steps.py`, `observer.py` | What happens whenever `state.step` is assigned |
| `generators.py`, `schedulers.py` | Keeping a repeated step's random numbers and learning rate |
| `journal.py`, `parts/` | Saving the state at each step, and going back to it |
| `comparison.py`, `sharing.py` | Comparing the ranks' states, and copying one to a new rank |
| `packing.py`, `arrays.py` | Finding the arrays in a value, and handling those of any library |
| `prelude.py` | Meeting a new rank in the calls that the script makes before `recover` |
| `survivor.py` | Talking to the agent. Pools use this too |
| `frameworks.py`, `*_groups.py`, `waits.py` | Freeing and destroying groups. Pools use these too |
"""
