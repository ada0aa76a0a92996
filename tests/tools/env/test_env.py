"""`pytest-msprobe env`: launch files, goldens and this machine."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from pytest_msprobe import record
from pytest_msprobe.tools.env import machine
from pytest_msprobe.tools.env.launch import read_launch
from tests.frameworks.torch.test_simulated_npu import needs_simulator
from tests.support.project import ROOT

SAMPLES = ROOT / "fixtures/formats/env"
NEVER = "never passed on"
MODEL = """
def test(msprobe):
    change = os.environ.get("CHANGE")
    model, x = nn.Sequential(MLP(), nn.Dropout(0.2 if change == "rate" else 0.1)), torch.randn(64, 32)
    with torch.no_grad():
        weight = model[0].fc2.weight
        weight *= {"rounding": 1 + 2e-7, "weights": 1.001}.get(change, 1)
        x *= 1 + 2e-7 * (change == "rounding")
        x = x.flip(0) if change == "inputs" else x
    torch.rand(int(change == "state"))
    with msprobe.golden(model, deterministic=True):
        model(x).sum().backward()
"""


ENV_SESSION = """\
$ pytest-msprobe env train.sh train.yaml
train.sh agrees with train.yaml: 7 facts compared
$ pytest-msprobe env other.json saved.json
--lr is the likeliest cause
target       3e-4  (other.json)
bench        1e-4  (saved.json)
kind         hyperparameter, from train.sh
also         MKL_CBWR (variable): COMPATIBLE against not set
"""


def run_session(session, cli):
    """Runs the commands after each `$`, which must print every line shown. Three dots stand for anything."""
    for command, *lines in (part.splitlines() for part in session.split("$ ")[1:]):
        out = cli(*command.split()[1:], code=int(" agrees " not in lines[0])).out
        for line in lines:
            assert re.search(f"^{'.*'.join(map(re.escape, line.split('...')))}$", out, re.M), out
    return out


def launch(text, name="run.sh"):
    """YAML if it does not start a program."""
    file = Path(name if "python" in text else name.replace(".sh", ".yaml"))
    file.write_text(text)
    return file


def settings(text):
    return read_launch(launch(text), "the file")[0]


@pytest.fixture
def only(monkeypatch):
    """Hides the frameworks that a test has no use for, as each takes seconds."""
    return lambda *names: monkeypatch.setattr(machine, "find_spec", lambda name: name in names)


def test_the_example(cli):
    shutil.copytree(SAMPLES, ".", dirs_exist_ok=True)
    run_session(ENV_SESSION, cli)


def test_a_file_of_the_first_format_is_read(cli):
    golden = next(ROOT.glob("fixtures/formats/3/goldens/*/*fingerprint*"))
    assert cli.report("env", SAMPLES / "saved.json", golden, code=0)["compared"] > 10
    assert cli.report("env", SAMPLES / "saved.json", SAMPLES / "train.yaml", code=0)["compared"] == 7


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "A=1\nB=${A}0\npython t.py --n=$B --m '$B' --low -1 -b 8",
            {"--n": "10", "--m": "$B", "--low": "-1", "-b": "8"},
        ),
        (
            "A=(--a 1)\nA+=(--b)\nC='--c 2'\nC+=' --d'\npython t.py ${A[@]} $C",
            {"--a": "1", "--b": "true", "--c": "2", "--d": "true"},
        ),
        ('A="\n --a 1 \\\n --b 2\n"\npython t.py $A > log # --c', {"--a": "1", "--b": "2"}),
        ("S=big\nif [ $S = big ]; then N=8; else N=2; fi\npython t.py --n $N", {"--n": "8|2", "S": "big"}),
        ("case $1 in\n a) N=1;;\n --n) N=2;;\nesac\npython t.py --n $N", {"--n": "1|2"}),
        (
            "export A=1 B=2\nC=3 python t.py model.depth=4 --a $A",
            {"A": "1", "B": "2", "C": "3", "model.depth": "4", "--a": "1"},
        ),
        ('N=2\ncat <<E >ds.json\n{"zero": {"stage": $N}}\nE\npython t.py', {"zero.stage": "2", "N": "2"}),
        (
            "cat <<E\nit's --not 1\nE\npython t.py --a `touch ran` --b $(touch ran)",
            {"--a": "<computed>", "--b": "<computed>"},
        ),
        ('bash go.sh "python t.py --mode train" 8', {"--mode": "train", "arguments": "8"}),
        (
            "python t.py --max-tokens 5 --pad-token x --input-key text",
            {"--max-tokens": "5", "--pad-token": "x", "--input-key": "text"},
        ),
        (
            "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}\nc: [{z: 4}]",
            {"a.x": "1", "a.y": "2", "b.x": "1", "b.y": "3", "c.0.z": "4"},
        ),
        ("N=3\n((N *= 2))\nlet N+=1\npython t.py --n $N --m $((2**12))", {"--n": "7", "--m": "4096"}),
        (
            "A=true B=on\nif $A; then :; fi\n[[ a && $B = on ]]\nS=7B\npython t.py $S bf16 hunter2 8 /a",
            {"A": "true", "B": "on", "arguments": "7B bf16 8"},
        ),
        ("A='--a 1'\npython t.py --b --set c=2", {"--a": "1", "--b": "true", "c": "2", "use of A": NEVER}),
        (
            "ignore_token_id: -100\ninput_layout: BSH\ntype: ChatGLM2ForConditionalGeneration\ndata_dir: ''",
            {"ignore_token_id": "-100", "input_layout": "BSH", "type": "ChatGLM2ForConditionalGeneration"},
        ),
        ("a: !!pickle/apply:os.mkdir [ran]", {"a": "ran"}),
    ],
)
def test_reading(cli, text, expected):
    assert settings(text) == expected
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("target", "bench", "culprit"),
    [
        ("--lr 1e-4 --epochs 3", "--num_train_epochs=3.0 --learning-rate 0.0001", None),
        ("--master-addr a --port 1 --out x --data /a/b", "--master-addr b --port 2 --out y --data ~/c", None),
        ("CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=6,7", None),
        ("CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=0", "CUDA_VISIBLE_DEVICES"),
        ("--log-interval 1 --layers 2 --lr 1", "--log-interval 2 --layers 3 --lr 2", "--lr"),
        ("--lr 1 --seed 9007199254740993", "--lr 2 --seed 9007199254740992", "--seed"),
        ("--bf16 depth=2", "depth=2", "--bf16"),
        ("--freq '([0]*3+[1])*2'", "--freq '[0]*3+[1]*2'", "--freq"),
        ("--data data/one", "--data mine/one", None),
        ("actor.model.path=org/small", "actor.model.path=org/large", "actor.model.path"),
        ("--load /a/b", "", "--load"),
        ("--model_name_or_path org/small", "--model_name_or_path org/large", "--model_name_or_path"),
        ("--data-path 0.3 /a 0.7 /b", "--data-path 0.4 /a 0.6 /b", "--data-path"),
        ("actor.lr=1 critic.lr=2", "actor.lr=2 critic.lr=1", "actor.lr"),
    ],
)
def test_comparing_launch_files(cli, target, bench, culprit):
    files = launch(f"python t.py --n 1 {target}", "a.sh"), launch(f"python t.py --n 1 {bench}", "b.sh")
    report = cli.report("env", *files, code=int(bool(culprit)))
    assert (report["culprit"] or {}).get("name") == culprit


def test_what_only_a_run_would_tell_is_not_called_equal(cli):
    files = [launch(f"python t.py --n 1 --lr $(echo {n}) --wd $WD", f"{n}.sh") for n in (1, 2)]
    report = cli.report("env", *files, code=0)
    assert report["compared"] == 1
    assert report["notes"][0].endswith("--lr, --wd")


def test_json_launch_files(cli):
    for stage in (1, 2):
        Path(f"{stage}.json").write_text(json.dumps({"zero": {"stage": stage}}))
    assert cli.report("env", "1.json", "2.json", code=1)["culprit"]["name"] == "zero.stage"


def test_the_optimizer_of_a_golden(cli):
    for name, rates in {"a": (0.1, 0.1, 0.05), "b": (0.1, 0.1, 0.1)}.items():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        with record(f"{name}.msprobe", model, optimizer=optimizer) as check:
            for rate in rates:
                optimizer.param_groups[0]["lr"] = rate
                model(torch.ones(2)).sum().backward()
                optimizer.step()
                check.step()
    culprit = cli.report("env", "a.msprobe", "b.msprobe", code=1)["culprit"]
    assert (culprit["name"], culprit["target"], culprit["detail"]) == ("lr", "0.05", "after 2 equal steps")


def test_nothing_private_gets_out(cli, only, monkeypatch):
    only()
    monkeypatch.setenv("SOME_VARIABLE", "hush")
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    script = f"""
        export WANDB_API_KEY=hush DB_PASSWORD='hush hush' SAK={"hush1" * 5}
        MY_TOKEN=hush
        wandb login hush
        sshpass -p hush ssh somewhere
        python t.py --lr 1 --innocent $MY_TOKEN --hub-token hush --x hf_hushhushhush \\
            --store s3://me:hush@b/c --to me:hush@host --extra '{{"password": "hush"}}' \\
            --vocab {Path.home()}/hush --y ${{A_TOKEN:-hush}} -k=hush --secret -hush
    """
    nested = f"""
        db: {{user: hush, password: hush}}
        credentials: {{first: hush}}
        env: [{{name: HF_TOKEN, value: hush}}, AUTH_TOKEN=hush]
        args: [--apiKey, hush]
        mix: {{"{Path.home()}/hush": 1}}
    """
    out = cli("env", "--save", "a.json", launch(script), launch(nested), code=0).out
    for text in (out, Path("a.json").read_text()):
        assert "hush" not in text
        assert all(word in text for word in ("--lr", "Ring", "numpy"))
    cli.refuses("env", launch("a: 'hush"), "a.json", saying="line 1")


def test_goldens(cli, project, only, monkeypatch):
    project.write(MODEL)
    for change in ("nothing", "rounding", "weights", "inputs", "state", "rate"):
        project.record(f"--msprobe-dir={change}", CHANGE=change)

    def culprit(change):
        report = cli.report("env", project.path / change, project.path / "nothing", code=1)
        assert not report["other_differences"]
        return report["culprit"]["kind"], report["culprit"]["name"]

    [rounded], [golden] = (list(project.path.glob(f"{name}/*/*.msprobe")) for name in ("rounding", "nothing"))
    assert rounded.read_bytes() != golden.read_bytes()
    cli("env", rounded, golden, code=0)
    assert culprit("weights") == ("weights", "0.fc2.weight")
    assert culprit("inputs") == ("inputs", "argument 0 of 0.fc1/linear")
    assert culprit("state") == culprit("rate") == ("random calls", "1/dropout")

    only("torch")
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    report = cli.report("env", golden, code=1)
    assert (report["culprit"]["name"], report["other_differences"]) == ("NVIDIA_TF32_OVERRIDE", [])
    assert any("deterministic is True in the golden" in note for note in report["notes"])


def test_this_machine_without_a_framework(cli, only, monkeypatch):
    only()
    cli("env", "--save", "a.json", code=0)
    assert json.loads(Path("a.json").read_text()) == cli.report("env", code=0)
    cli("env", "a.json", code=0)
    monkeypatch.setenv("HCCL_DETERMINISTIC", "true")
    assert cli.report("env", "a.json", code=1)["culprit"]["name"] == "HCCL_DETERMINISTIC"


@pytest.mark.slow
def test_a_torch_npu_without_cann(cli, only, monkeypatch, tmp_path):
    only("torch")
    Path("torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open shared object file')")
    (info := tmp_path / "torch_npu-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 1")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:load")
    monkeypatch.syspath_prepend(tmp_path)
    found = cli.report("env", code=0)
    assert {"torch", "torch_npu", "torch import"} <= found["machine"]["facts"].keys()
    assert "source set_env.sh" in found["notes"][0]


@needs_simulator
def test_an_npu(cli, only, monkeypatch, tmp_path):
    only("torch")
    Path("torch_npu.py").write_text(
        "import sys, fixtures.simulated_npu\ndel sys.modules['torch_npu']\nfixtures.simulated_npu.install()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    found = cli.report("env", code=0)["machine"]
    assert "npu devices" in found["facts"]
    assert {"npu device", "cann", "npu conv hf32"} <= set(found["in_goldens"]["npu device"])


@pytest.mark.parametrize(
    ("name", "text", "saying"),
    [
        ("a.sh", "A=1\npython t.py --a 'b", "quote in line 2"),
        ("a.sh", "A=(1 2", "array in line 1"),
        ("a.sh", "A=12345678\n" + "A=$A$A\n" * 40, "over 1 MiB"),
        ("a.sh", "# nothing", "no options"),
        ("a.yaml", "a: &a [*a]", "nested too deeply"),
        ("a.py", "lr = 1", "not a launch file"),
        ("a.json", "{}", "no options"),
        ("a.json", '{"format": "pytest-msprobe environment", "vers', "damaged"),
        ("a.json", '{"format": "pytest-msprobe environment", "version": 1, "launch": 1}', "$.launch"),
        ("a.json", '{"format": "pytest-msprobe environment", "version": 2}', "Upgrade"),
        ("a.json", '{"format": "pytest-msprobe environment", "version": 1}', "nothing in common"),
        ("a.msprobe", "text", "not a golden"),
    ],
)
def test_bad_files(cli, name, text, saying):
    Path(name).write_text(text)
    cli.refuses("env", name, SAMPLES / "train.sh", saying=[name, saying])


def test_misuse(cli):
    Path("config.json").write_text("{}")
    cli.refuses("env", "--save", "config.json", saying="would overwrite")
    cli.refuses("env", "--save", "train.sh", saying=".json")
    cli.refuses("env", "a", "b", "c", saying="two files")
    cli.refuses("env", "absent.json", saying="absent.json")
    cli.refuses("env", SAMPLES / "train.sh", saying="second launch file")
