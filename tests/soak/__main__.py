"""Runs a part of the soak, and then sums up all parts in the folder.

Stop it at any moment. The same command goes on with the seeds that have no result yet. A trial that
finds a violation leaves its files in FOLDER/seed-N. To try it again, give its seed a new folder.
"""

import argparse
import gc
import multiprocessing.connection
import os
import signal
import sys
from pathlib import Path

from harness import ROOT

from soak import results, trial
from soak.trials import KINDS, choose_kind


def seed_range(text):
    first, _, end = text.partition(":")
    return range(int(first), int(end or int(first) + 1))


def parse_options():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=seed_range, default="0:1000000", metavar="FIRST[:END]", help="the part")
    add("--faults", type=int, default=10_000, help="stop once the folder has so many (10000)")
    add("--folder", type=Path, default=ROOT / "build" / "soak", help="for results (build/soak)")
    add("--workers", type=int, default=3 * os.cpu_count(), help="trials at once (3 for each core)")
    add("--kind", choices=KINDS, help="give every seed this kind of trial")
    add("--most-losses", type=int, default=1000, help="shorten each job to so many restarts")
    add("--summary", action="store_true", help="run nothing")
    return parser.parse_args()


def run_part(options):
    """Give each trial a process of its own, whose variables, folder and signals it may change."""
    folder, seeds = options.folder, options.seeds
    path = folder / f"seeds-{seeds.start}-{seeds.stop}.jsonl"
    running = {}

    def await_a_trial():
        for sentinel in multiprocessing.connection.wait(running):
            process, result = running.pop(sentinel)
            process.join()
            if process.exitcode:
                result.violation = f"the trial's own process ended with code {process.exitcode}"
                results.append(path, result)

    try:
        done = results.read(folder)
        for seed in seeds:
            if seed in done:
                continue
            if len(running) == options.workers:
                await_a_trial()
                done = results.read(folder)
            if results.count_faults(done.values()) >= options.faults:
                break
            result = results.Result(seed, options.kind or choose_kind(seed))
            arguments = KINDS[result.kind], result, options.most_losses, path
            process = multiprocessing.get_context("fork").Process(target=trial.run, args=arguments)
            process.start()
            running[process.sentinel] = process, result
        while running:
            await_a_trial()
    except KeyboardInterrupt:
        print("stopped; the same command goes on from here")
    finally:
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, signal.SIG_IGN)  # The trials must get to end their jobs.
        for process, _ in running.values():
            process.terminate()
        for process, _ in running.values():
            process.join()


def main():
    options = parse_options()
    options.folder = options.folder.resolve()
    options.folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.freeze()  # Otherwise each trial's collector would copy all of this process's pages.
    if not options.summary:
        run_part(options)
    found = list(results.read(options.folder).values())
    print(results.summarise(found))
    if any(result.violation for result in found):
        sys.exit(1)


if __name__ == "__main__":
    main()
