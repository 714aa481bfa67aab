"""The record that each job leaves on disk. docs/records.md describes the format.

A record is a folder with four files, each of which only grows at its end:

    events.jsonl     What has happened to the job and its ranks (events.py)
    output.msgpack   What the ranks have printed (output.py)
    usage.msgpack    What the ranks have used (samples.py)
    waits.msgpack    How much the ranks have waited for each other (samples.py)

Only the job's agent writes them, so nothing needs a lock. The types here are the stored format,
which later releases must open. They are therefore separate from the launcher's own events, which
may change freely, and `launcher/agent/record_entries.py` translates from those.
"""
