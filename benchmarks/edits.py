"""Does a check fail when an edit to a model's source moves its results, and pass when they keep their bits?

python benchmarks/edits.py [--half development|report] [--only GLOB] [--cases N] [--verbose]

Each case is labelled by running the edited and the unedited model without the plugin: see fixtures/truth.py.
Its id is model-dtype-mode-kernels-number, where "other" kernels are those that recorded the golden.
"""

import argparse
import sys
import tempfile
import zlib
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import harness
from fixtures.programs import SPECS

# How many edits are drawn for each dtype, mode and kernels. Those that raise are then dropped.
DRAWS = {
    "development": {
        "smollm2": 5,
        "minilm": 10,
        "resnet50": 6,
        "gpt2": 14,
        "llama": 14,
        "llama_outliers": 14,
        "gptj_outliers": 14,
        "mixtral": 12,
        "bart": 12,
        "bert": 14,
        "vit": 14,
        "convnet": 8,
    },
    "report": {
        "distilgpt2": 6,
        "t5_small": 5,
        "dinov2": 7,
        "qwen2": 12,
        "gemma2": 12,
        "bloom": 12,
        "neox_outliers": 13,
        "phi3_outliers": 13,
        "olmoe": 10,
        "t5": 10,
        "roberta": 14,
        "convnext": 12,
        "decoder": 10,
    },
}


def chosen_cases(options):
    """The numbers of the chosen edits, by model-dtype-mode-kernels."""
    groups, cases = {}, []
    for model, draws in DRAWS[options.half].items():
        if options.small and SPECS[model].pretrained:
            continue
        for parts in product([model], ["float32", "bfloat16"], SPECS[model].modes, ["same", "other"]):
            group = "-".join(parts)
            groups[group] = []
            cases += [(group, n) for n in range(draws) if harness.is_chosen(f"{group}-{n}", options)]
    cases.sort(key=lambda case: zlib.crc32(repr(case).encode()))
    for group, number in sorted(cases[: options.cases]):
        groups[group].append(number)
    return {group: numbers for group, numbers in groups.items() if numbers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    harness.add_options(parser, "edits", "llama-float32-forward-same-3")
    options = parser.parse_args()
    groups = chosen_cases(options)
    sources = [f"fixtures/{name}.py" for name in ("edits", "programs", "truth", "architectures")]
    labels = options.cache / harness.digest("benchmarks/edits_suite.py", *sources)
    with tempfile.TemporaryDirectory() as work:
        sessions = harness.Sessions(Path(work), "edits_suite", options, labels)
        missing = [group for group in groups if not sessions.has_golden(group)]
        same, other = ([group for group in missing if group.endswith(end)] for end in ("-same", "-other"))
        programs = dict.fromkeys(group.rpartition("-")[0] for group in groups)
        unmeasured = [name for name in programs if not list(labels.glob(f"{name}.*"))]
        sessions.run(
            "Recording on other kernels",
            {"record": other, "results": unmeasured},
            source=options.record_with,
            environment=harness.OTHER_KERNELS,
        )
        if options.record_with:
            sessions.run("Recording", {"record": same}, source=options.record_with)
            same = []
        sessions.run("Checking", {"record": same, "check": groups})
        harness.conclude(sessions, ["mode", "dtype", "kernels"], options)


if __name__ == "__main__":
    main()
