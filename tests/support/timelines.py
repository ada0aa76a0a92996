"""Read a timeline, and hold it to the rules of the Trace Event Format."""

import json
from collections import defaultdict


def load(path):
    """Its slices, each with the name of its track. Those of a track must nest."""
    events = json.loads(path.read_text("ascii"))["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices, ends = [event for event in events if event["ph"] != "M"], defaultdict(list)
    for event in slices:
        assert event.keys() == {"ph", "name", "cat", "pid", "tid", "ts", "dur", "args"}
        assert event["ph"] == "X"
        start, end, around = *span(event), ends[event["tid"]]
        assert 0 <= start <= end
        while around and around[-1] <= start:
            around.pop()
        assert not around or end <= around[-1]
        around.append(end)
        event["track"] = tracks[event["tid"]]
    return slices


def span(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event["dur"] * 1000)


def encloses(outer, inner):
    return span(outer)[0] <= span(inner)[0] and span(inner)[1] <= span(outer)[1]


def named(slices, kind):
    return {event["name"]: event for event in slices if event["cat"] == kind}


def kernels_of(slices, op):
    return [event["name"] for event in slices if event["cat"] != "op" and event["args"].get("op") == op]


def traced(project, *arguments, **options):
    """The report and the slices of each check, by the start of its file's name."""
    result = project.run("--msprobe-trace", "--msprobe-out=out", *arguments, **options)
    assert result.ret == 0
    found = {}
    for file in (project.path / "out/timelines").iterdir():
        assert f"  out/timelines/{file.name}" in result.stdout.lines
        report = json.loads((project.path / "out/reports" / file.name).read_text())
        name, _, rest = file.stem.rpartition(".")
        found[name + rest[8:]] = report, load(file)
    return found


def times(report):
    return {row["name"]: row["time"] for row in report["ops"] if row["kind"] == "op"}
