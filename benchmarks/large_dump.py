"""A statistics dump of any length, made by repeating the step of a real one."""

import json
import random
from pathlib import Path

SAMPLE = Path(__file__).resolve().parent.parent / "fixtures/dumps/26.2.0/statistics-mix/bench/step0/proc9609"


def write(folder, ops, *, noise=0.0, fault_at=None):
    """Every repeat has figures of its own. `noise` moves them as rounding would; one gelu is off by 1%."""
    document = json.loads((SAMPLE / "dump.json").read_text())
    entries = {name: entry for name, entry in document["data"].items() if not name.startswith("Module")}
    [*_, frames] = [stack[1] for stack in json.loads((SAMPLE / "stack.json").read_text()).values()]
    data, rounding = {}, random.Random(1)
    for turn in range(-(-ops // len(entries))):
        moved = {}

        def changed(item, turn=turn, moved=moved, fault=False):
            if isinstance(item, list):
                return [changed(part, fault=fault) for part in item]
            if not isinstance(item, dict) or "Max" not in item:
                return {key: changed(part) for key, part in item.items()} if isinstance(item, dict) else item
            factor = moved.setdefault(
                item["Norm"], (1 + noise * rounding.uniform(-1, 1)) * (1 + 0.01 * fault)
            )
            return item | {
                key: item[key] * (1 + turn / ops) * factor for key in ("Max", "Min", "Mean", "Norm")
            }

        for name, entry in entries.items():
            stem, number, phase = name.rsplit(".", 2)
            faulty = fault_at == turn and name == "Functional.gelu.0.forward"
            number = int(number) + turn * (2 if "linear" in stem else 1)
            data[f"{stem}.{number}.{phase}"] = {
                key: changed(part, fault=faulty) if key == "output" else changed(part)
                for key, part in entry.items()
            }
    place = Path(folder, "step0", "rank0")
    place.mkdir(parents=True)
    files = {
        "dump.json": document | {"level": "L1", "data": data},
        "stack.json": {"0": [[name for name in data if name.endswith("forward")], frames]},
        "construct.json": {},
    }
    for name, content in files.items():
        (place / name).write_text(json.dumps(content, indent=1))
    return place / "dump.json"
