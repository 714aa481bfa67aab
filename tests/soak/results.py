"""Keeps the trials' results in a folder, with a line of JSON for each, and adds them up."""

import json
import os
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass, field


@dataclass
class Result:
    seed: int
    kind: str
    features: list[str] = field(default_factory=list)
    # Each fault that was injected and has passed its checks is here, with the seconds that it took.
    faults: list[tuple[str, float]] = field(default_factory=list)
    violation: str = ""
    skipped: str = ""  # This is what the machine lacks for the trial.
    seconds: float = 0.0


def append(path, result):
    """Add a result with a single write, so that trials and parts can share the file."""
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    # The newline comes first, which keeps this line apart from one that a crash has cut short.
    os.write(file, f"\n{json.dumps(asdict(result))}".encode())
    os.close(file)


def read(folder):
    """Return the results of all parts in a folder, by seed."""
    results = {}
    for path in sorted(folder.glob("*.jsonl")):
        for line in path.read_text().splitlines():
            if line.endswith("}"):
                result = Result(**json.loads(line))
                results[result.seed] = result
    return results


def count_faults(results):
    return sum(len(result.faults) for result in results)


def summarise(results):
    """Return tables of the faults by kind of trial, by feature and by name, and then the totals."""
    by_kind, by_feature, by_fault, skipped = (defaultdict(list) for _ in range(4))
    for result in results:
        if result.skipped:
            skipped[f"{result.kind}: {result.skipped}"].append(result)
            continue
        by_kind[result.kind].append(result)
        for feature in result.features:
            by_feature[feature].append(result)
        for name, seconds in result.faults:
            by_fault[name].append(seconds)

    lines = []
    for title, groups in ("kind", by_kind), ("feature", by_feature):
        lines.append(f"{title:24}  trials  faults  violations")
        for name, group in sorted(groups.items()):
            violations = sum(bool(result.violation) for result in group)
            lines.append(f"{name:24}{len(group):8}{count_faults(group):8}{violations:12}")
        lines.append("")
    lines.append(f"{'fault':32}  faults  median s  longest s")
    for name, times in sorted(by_fault.items()):
        lines.append(f"{name:32}{len(times):8}{statistics.median(times):10.2f}{max(times):11.2f}")
    lines.append("")
    lines += [f"skipped {len(group)} of {reason}" for reason, group in skipped.items()]
    violated = [result for result in results if result.violation]
    lines += [f"seed {each.seed}: {each.violation.splitlines()[0]}" for each in violated]
    trials = sum(map(len, by_kind.values()))
    lines.append(f"{count_faults(results)} faults in {trials} trials, {len(violated)} violations")
    return "\n".join(lines)
