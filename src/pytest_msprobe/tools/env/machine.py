"""Survey this machine.

Each framework is asked in a process of its own: it may be broken, or refuse to share a device.
"""

from __future__ import annotations

import importlib
import json
import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from pytest_msprobe import redact
from pytest_msprobe.check.context import Context
from pytest_msprobe.tools.env.survey import Machine

_PACKAGES = re.compile(
    r"torch(vision|audio|ao|air|_npu)?|mind(spore|formers|speed|nlp|one)|numpy|scipy|mkl|ml_dtypes|pillow|apex"
    r"|transformers|tokenizers|sentencepiece|datasets|accelerate|peft|trl|diffusers|timm|safetensors|deepspeed"
    r"|megatron_(core|lm)|transformer_engine|flash_attn|xformers|bitsandbytes|(triton|vllm)(_ascend)?|verl"
    r"|(pytorch_)?lightning|opencv_python(_headless)?|nvidia_(cublas|cudnn|nccl)(_cu\d+)?"
)
_VARIABLES = (
    "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE", "PYTHONHASHSEED",
    "ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "CUBLAS_WORKSPACE_CONFIG", "CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "NCCL_DETERMINISTIC",
    "NCCL_ALGO", "NCCL_PROTO", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", "HCCL_DETERMINISTIC", "HCCL_ALGO",
    "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE", "HCCL_OP_EXPANSION_MODE", "LCCL_DETERMINISTIC",
    "CLOSE_MATMUL_K_SHIFT", "ATB_LLM_LCOC_ENABLE", "INF_NAN_MODE_ENABLE", "INF_NAN_MODE_FORCE_DISABLE",
    "FORCE_OVERFLOW_CHECK", "ASCEND_LAUNCH_BLOCKING", "TASK_QUEUE_ENABLE", "TORCH_NPU_USE_COMPATIBLE_IMPL",
    "TORCHDYNAMO_DISABLE", "MS_JIT", "MS_ASCEND_CHECK_OVERFLOW_MODE",
)  # fmt: skip
_FILES = {
    "cpu": ("/proc/cpuinfo", r"^model name\s*: (.+)"),
    "nvidia driver": ("/proc/driver/nvidia/version", r"^NVRM version:.*?\s(\d+\.[\d.]+)"),
    "ascend driver": ("/usr/local/Ascend/driver/version.info", r"^Version=(\S+)"),
    "ascend firmware": ("/usr/local/Ascend/firmware/version.info", r"^Version=(\S+)"),
}
_CHILD_PROGRAM = f"import sys; name, *sys.path[:] = sys.argv[1:]; from {__name__} import answer; answer(name)"
_ANSWER_PREFIX = "\npytest-msprobe answers: "
_TIMEOUT_SECONDS = 300


def survey_machine(context: Context) -> tuple[Machine, list[str]]:
    """Return this machine's facts, and notes on the frameworks that could not be asked."""
    groups = {"python": context.environment()}
    notes = list[str]()
    facts = groups["python"] | _package_versions() | _read_system_facts()
    names = [name for name in ("torch", "mindspore") if find_spec(name)]
    with ThreadPoolExecutor() as pool:
        for name, (own, problem) in zip(names, pool.map(_ask_framework, names), strict=True):
            for key, group in own.items():
                facts |= group
                groups[key] = groups.get(key, {}) | group
            if problem:
                facts[f"{name} import"] = "fails"
                notes.append(problem)
    facts |= {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    facts |= {name: redact.redact_word(text) for name, text in facts.items() if name.isupper()}
    return Machine(facts, {key: list(group) for key, group in groups.items() if key}), notes


def _package_versions() -> dict[str, str]:
    """Return the installed versions of the packages that can change a model's numbers."""
    found: dict[str, str] = {}
    for package in metadata.distributions():
        if _PACKAGES.fullmatch(name := re.sub(r"[-.]", "_", package.metadata["Name"] or "").lower()):
            found.setdefault(name, package.version)  # the first on the path is the one that is imported
    return dict(sorted(found.items()))


def _read_system_facts() -> dict[str, str]:
    """Return the versions of libc and the drivers, and the CPU's name."""
    facts = {"libc": " ".join(platform.libc_ver()).strip()}
    for name, (file, pattern) in _FILES.items():
        with suppress(OSError):
            if found := re.search(pattern, Path(file).read_text(errors="replace"), re.M):
                facts[name] = found[1]
    return {name: text for name, text in facts.items() if text}


def _ask_framework(name: str, **variables: str) -> tuple[dict[str, dict[str, str]], str]:
    """Run ``answer`` in a new process. Returns the framework's groups of facts, and any problem."""
    command = [sys.executable, "-c", _CHILD_PROGRAM, name, *sys.path]
    try:
        done = subprocess.run(
            command, env=os.environ | variables, input=b"", capture_output=True, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        return {}, f"{name} gave no answer in {_TIMEOUT_SECONDS} seconds"
    line = done.stdout.decode(errors="replace").partition(_ANSWER_PREFIX)[2].partition("\n")[0]
    if not line:
        return {}, f"{name} ends its process with status {done.returncode}"
    groups, problem = json.loads(line)
    if not groups and "torch_npu" in problem and not variables:
        # A broken torch_npu keeps torch from being imported. Without it, torch can still describe itself.
        groups = _ask_framework(name, TORCH_DEVICE_BACKEND_AUTOLOAD="0")[0]
    return groups, " ".join(redact.redact_word(word) for word in problem.split())


def answer(name: str) -> None:
    """Import a framework, and print its facts as one line of JSON. This runs in the child process."""
    from pytest_msprobe import frameworks
    from pytest_msprobe.errors import MsprobeError

    groups = {}
    problem = ""
    try:
        frameworks.require_framework_named(name, "it was to be described")
        for key, facts in importlib.import_module(f"{frameworks.__name__}.{name}.machine").survey():
            groups[key] = facts
    except MsprobeError as error:
        problem = str(error)
    except Exception as error:
        first = str(error).strip().partition("\n")[0][:200]
        problem = f"{name} fails with {type(error).__name__}: {first}"
    print(_ANSWER_PREFIX + json.dumps([groups, problem]), flush=True)
