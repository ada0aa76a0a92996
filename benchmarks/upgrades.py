"""Does an upgrade of transformers pass when the results stay, and fail in the right module when they do not?

python benchmarks/upgrades.py [--half development|report] [--only GLOB] [--cases N] [--verbose]

The older release records, and the newer one is checked. Each case is labelled by the results of both without
the plugin. Its id is model-dtype-variant-older-newer, and ends in -planted if the newer side has a mistake.
The first run installs the releases in the cache.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import zlib
from importlib.metadata import version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import harness
from fixtures.programs import SPECS

RELEASES = ["4.48.3", "4.57.1", "5.0.0", "5.27.1"]
UPGRADES = [("4.48.3", "4.57.1"), ("4.57.1", "5.0.0"), ("5.0.0", "5.27.1"), ("4.57.1", "5.27.1")]
MODELS = {
    "development": ["distilgpt2", "llama", "mistral", "mixtral", "gptj_outliers", "bart", "bert", "vit"],
    "report": ["smollm2", "qwen2", "gemma2", "bloom", "neox_outliers", "t5", "roberta", "convnext"],
}


def programs(model):
    """The names of the ways to run a model. The first is the one in which a mistake is planted."""
    spec = SPECS[model]
    if spec.task == "image":
        main, more = ["plain", "backward"], []
    elif "generate" in spec.modes:
        main, more = ["padded", "backward", "generate"], ["plain", "plain_uncached", "padded_uncached"]
    else:
        main, more = ["padded", "backward"], ["plain"]
    names = [f"{model}-float32-{variant}" for variant in main + more]
    return names if spec.pretrained else names + [f"{model}-bfloat16-{variant}" for variant in main]


def chosen_cases(options):
    cases = []
    for model in MODELS[options.half]:
        if options.small and SPECS[model].pretrained:
            continue
        for index, name in enumerate(programs(model)):
            for older, newer in UPGRADES:
                case = {"id": f"{name}-{older}-{newer}", "program": name, "older": older, "newer": newer}
                cases.append(case | {"planted": False})
                if index == 0:
                    cases.append(case | {"id": f"{case['id']}-planted", "planted": True})
    cases = [case for case in cases if harness.is_chosen(case["id"], options)]
    taken = sorted(cases, key=lambda case: zlib.crc32(case["id"].encode()))[: options.cases]
    return [case for case in cases if case in taken]


def installed(release, cache):
    """The folder of a release with its dependencies. NumPy stays at the version that torch runs with."""
    folder = cache.resolve() / release / "site-packages"
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        packages = [f"transformers=={release}", f"numpy=={version('numpy')}"]
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", f"--target={partial}"]
        subprocess.run([*command, *packages], check=True)
        partial.rename(folder)
    return folder


def run_release(sessions, release, cases, labels, options):
    """Checks the cases in which this release is the newer one, and records those in which it is the older."""
    recorded = [case for case in cases if case["older"] == release]
    goldens = dict.fromkeys(f"{case['program']}-{release}" for case in recorded)
    unlabelled = [case for case in recorded if not (labels / f"{case['id']}.json").exists()]
    models = dict.fromkeys(case["program"].split("-")[0] for case in cases if release == RELEASES[0])
    jobs = {
        "save": [model for model in models if not SPECS[model].pretrained and not (labels / model).exists()],
        "results": list(dict.fromkeys(f"{case['program']}-{release}" for case in unlabelled)),
        "record": [golden for golden in goldens if not sessions.has_golden(golden)],
    }
    checks = [case for case in cases if case["newer"] == release]
    if not checks and not any(jobs.values()):
        return
    libraries = [installed(release, options.cache)]
    if options.record_with:
        sessions.run(f"Recording with {release}", jobs, source=options.record_with, libraries=libraries)
        jobs = {}
    sessions.run(f"Running {release}", jobs | {"check": checks}, libraries=libraries)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    harness.add_options(parser, "upgrades", "llama-float32-padded-4.57.1-5.27.1")
    options = parser.parse_args()
    cases = chosen_cases(options)
    sources = [f"fixtures/{name}.py" for name in ("edits", "programs", "truth")]
    labels = options.cache / harness.digest("benchmarks/upgrades_suite.py", *sources)
    with tempfile.TemporaryDirectory() as work:
        sessions = harness.Sessions(Path(work), "upgrades_suite", options, labels)
        for release in RELEASES:
            run_release(sessions, release, cases, labels, options)
        harness.conclude(sessions, ["mode", "dtype", "upgrade"], options)


if __name__ == "__main__":
    main()
