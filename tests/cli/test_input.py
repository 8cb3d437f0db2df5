"""Input as people type it: the same result as the clean form, or a message that names the cause."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import PROBES, ROOT, SMALL, cli, small_toml, spawn

from purejaxgdpo import envs, load_policy
from purejaxgdpo.cli import flags, results, training
from purejaxgdpo.core.settings import coerce
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import algorithm_files, plan, presets
from purejaxgdpo.runner.training import program

CLEAN = """algorithm = "gdpo-rollout"
env = "task/point-robot"
seeds = 2
[config]
total_steps = 1000000
kl_coef = 1.0
reward_weights = { energy = 2.0 }
[grid]
learning_rate = [0.001, 0.003]
"reward_weights.collision" = [0.5, 1.0]
"""


def planned(tmp_path, content):
    path = tmp_path / "mes expériences" / "a b.toml"
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return plan.make(experiment.read(path))


def described(made):
    return made.experiment.algorithm, made.experiment.env, [(run.identity(), run.config) for run in made.runs]


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("1000000", "1e6"),
        ("1000000", "1_000_000"),
        ("1000000", '"1e6"'),
        ("kl_coef = 1.0", "kl-coef = 1"),
        ("learning_rate", "Learning-Rate"),
        ("task/point-robot", "Point_Robot"),
        ("gdpo-rollout", "GDPO_rollout"),
        ('"reward_weights.collision"', "reward-weights.collision"),
        ("seeds = 2", "seeds = [0, 1]"),
        ("\n", "\r\n"),
        ("algorithm", "\ufeffalgorithm"),
    ],
)
def test_other_spellings_give_the_same_runs(tmp_path, clean, typed):
    assert described(planned(tmp_path, CLEAN.replace(clean, typed))) == described(planned(tmp_path, CLEAN))


def test_the_resolved_experiment_gives_the_same_runs_again(tmp_path):
    first = planned(tmp_path, small_toml(config='drift_ratio = "none"', grid="epochs = [1, 2]"))
    assert first.runs[0].config.drift_ratio is None
    assert described(planned(tmp_path, experiment.dumps(first.experiment))) == described(first)


def test_floats_share_a_program_and_static_values_do_not(tmp_path):
    made = planned(tmp_path, small_toml(grid='gamma = [0.9, 1]\nepochs = [1, 2]\n"group_weights.energy" = [0.1, 0.3]'))
    assert [len(runs) for runs in made.programs] == [12, 12]
    assert made.runs[-1].identity() == {
        "id": 23,
        "seed": 2,
        "grid": {"gamma": 1, "epochs": 2, "group_weights.energy": 0.3},
    }


def test_config_goes_over_the_preset_and_new_groups_drop_its_weights(tmp_path):
    tuned = presets.grouping("task/point-robot")["group_weights"]
    fixed = 'weighting = "fixed"\n'
    assert planned(tmp_path, small_toml(config=fixed + "group_weights.Effort = 7")).runs[0].config.group_weights == {
        name: weight for name, weight in tuned.items() if name != "effort"
    } | {"Effort": 7}
    assert planned(tmp_path, small_toml(config=fixed + 'groups.all = ["*"]')).runs[0].config.group_weights == {}


def test_names_that_differ_only_in_case_are_two_names(tmp_path):
    env = f'algorithm = "gdpo"\nenv = "{PROBES}:cased"\n[env_options]\nv = 1\nV = 2\n'
    config = "[config]\nreward_weights = { v = 3 }\ngroup_weights = { v = 4 }\n"
    grid = "[grid]\nreward_weights.V = [5]\ngroup_weights.V = [6]\nenv_options.V = [7]"
    (run,) = planned(tmp_path, env + config + grid).runs
    assert (run.config.reward_weights, run.config.group_weights) == ({"v": 3, "V": 5}, {"v": 4, "V": 6})
    assert run.env.reward_weights == {"v": 1, "V": 7}


def test_a_comma_that_may_be_a_thousands_comma_says_how_it_was_read():
    with pytest.warns(UserWarning, match="two numbers. For one, write 8192"):
        assert coerce(tuple[int, ...], "8,192", "hidden_sizes") == (8, 192)
    assert coerce(tuple[float, ...], "0.5,0.25", "range") == (0.5, 0.25)


@pytest.mark.slow
def test_a_tilde_is_the_home_folder_in_every_path(finished, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert cli(*SMALL, "--out=~/run").code == 0
    assert cli("report", "~/run", "--out=~/page.html").code == 0
    assert load_policy("~/run").config.num_envs == 4
    assert (tmp_path / "page.html").exists() and not (tmp_path / "~").exists()


@pytest.fixture
def no_compiling(monkeypatch):
    monkeypatch.setattr(program, "Trainer", lambda *_: pytest.fail("It began to compile."))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (small_toml(config="learning_rat = 0.1"), ["learning_rat", "Did you mean 'learning_rate'"]),
        (small_toml(top="seed = 1"), ["'seed'", "Did you mean 'seeds'"]),
        (small_toml(config="learning_rate = 0,001"), ["learning_rate", "comma"]),
        (small_toml(config='learning_rate = "0,001"'), ["learning_rate", "comma"]),
        (small_toml(grid="clip_range = [0,1, 2,5]"), ["clip_range", "comma"]),
        (small_toml(grid='"reward_weights.energy" = [0,5, 1, 2]'), ["[0,5, 1, 2]", "decimal commas"]),
        (small_toml(grid="kl_coef = [\n  1,\n  2,5,\n]"), ["2,5", "decimal commas"]),
        (small_toml(grid="gamma = []"), ["gamma", "empty"]),
        (small_toml(grid="gamma = 0.9"), ["gamma", "list"]),
        (small_toml(grid="learning_rate = [0.1, -0.1]"), ["learning_rate", "negative"]),
        (small_toml(config="gamma = nan"), ["gamma", "finite"]),
        (small_toml(config="gamma = 99"), ["gamma", "at most 1"]),
        (small_toml(config="gamma = true"), ["gamma", "number"]),
        (small_toml(config="gae-lambda = 1\ngae_lambda = 0"), ["gae_lambda", "twice"]),
        (small_toml(grid='"group_weights.efort" = [1]'), ["efort", "Did you mean 'effort'"]),
        (small_toml(seeds="1e9"), ["seeds", "100_000"]),
        (small_toml(seeds=60_000, grid="gamma = [0.1, 0.2]"), ["120_000 runs", "limit"]),
        (small_toml(grid='hidden_sizes = ["4,096"]'), ["hidden_sizes", "thousands"]),
        (small_toml(seeds=0), ["seeds", "at least 1"]),
        (small_toml().encode("utf-16"), ["UTF-8"]),
        ("", ["needs algorithm and env"]),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, no_compiling, content, words):
    (tmp_path / "e.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    result = cli("sweep", tmp_path / "e.toml", "--out", tmp_path / "out")
    assert result.code == 2 and all(word in result.err for word in words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        ("--env brax/hoper", ["Did you mean 'brax/hopper'"]),
        ("--learning-rat 1", ["Did you mean '--learning-rate'"]),
        ("--groups a=completion,progres b=energy,smoothness,collision", ["Did you mean 'progress'"]),
        ("--groups a=* b=energy", ["'energy' is in two groups"]),
        ("--groups a=completion,progress", ["No group holds", "'energy'"]),
        ("--group-weights efort=1", ["Did you mean 'effort'"]),
        ("--reward-weights enrgy=1", ["Did you mean 'energy'"]),
        ("--minibatches 7", ["does not divide", "nearest that does is 8"]),
        ("--total-steps 100", ["too few", "at least 256"]),
        ("--total-steps 1.5", ["whole number"]),
        ("--learning-rate -1e-3", ["negative"]),
        ("--num-envs 1e7", ["num_envs", "limit"]),
        ("--normalization grouped", ["per_group"]),
        ("--weighting constrained", ["primary"]),
        ("--bounds safety=-1", ["constrained"]),
        pytest.param("--devices-per-run 3", ["does not divide", "nearest that works is 2"], marks=pytest.mark.cpu),
        ("--env-options action_repeat=0", ["action_repeat", "at least 1"]),
        ("--init-from nowhere", ["does not exist"]),
        ("--seeds 1,000", ["--seeds", "thousands"]),
        ("--schedules.kl_coef [0,5, 1]", ["decimal commas"]),
        ("--hidden-sizes 1,024", ["--hidden-sizes", "thousands"]),
        ("--hidden-sizes 512 2,048", ["--hidden-sizes", "thousands"]),
    ],
)
def test_a_wrong_flag_is_refused_with_its_cause(tmp_path, no_compiling, wrong, words):
    result = cli(*SMALL, *wrong.split(), "--out", tmp_path / "out")
    assert result.code == 2 and all(word in result.err for word in words)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "expected", "spellings"),
    [
        ("total_steps", 10**6, ["--total-steps 1e6", "--total_steps=1_000_000"]),
        ("hidden_sizes", (8, 4), ["--hidden-sizes 8 4", "--hidden-sizes 8,4", "--hidden-sizes [8, 4]"]),
        ("squash_actions", True, ["--squash-actions", "--squash-actions True"]),
        ("squash_actions", False, ["--no-squash-actions", "--squash-actions=false"]),
        (
            "group_weights",
            {"a": 1, "b": 0.5},
            [
                "--group-weights a=1 b=0.5",
                "--group-weights a=1,b=0.5",
                "--group-weights a 1 b 0.5",
                "--group-weights.a 1 --group-weights.b .5",
                '--group-weights {"a": 1, "b": 0.5}',
            ],
        ),
        ("groups", {"a": ("x", "y")}, ["--groups a=x,y", "--groups.a x y", '--groups {a = ["x", "y"]}']),
    ],
)
def test_flags_as_people_type_them(name, expected, spellings):
    for spelling in spellings:
        words = ["gdpo", "--env", "any", *spelling.split()]
        assert flags.parse(training.Train, words, "train", training.setting_types(words))[name] == expected


def test_flags_may_come_before_the_folder():
    words = ["--greedy", "--episodes", "1e2", "runs/a", "--preference", "a=1", "--preference.b", "2"]
    expected = {"folder": Path("runs/a"), "greedy": True, "episodes": 100, "preference": {"a": 1, "b": 2}}
    assert flags.parse(results.Evaluate, words, "evaluate") == expected


def test_the_file_that_runs_an_ablation_is_gdpo_itself(tmp_path):
    text = small_toml(config='Drift-Ratio = 4\nprimary = "task"', grid='weighting = ["constrained"]')
    assert planned(tmp_path, text).algorithm.source.path.name == "gdpo.py"


def test_help_needs_no_heavy_library_and_lists_an_algorithms_fields():
    script = "import sys, purejaxgdpo.cli; sys.exit(len({'jax', 'numpy', 'pandas', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
    for name in algorithm_files.BUILT_IN:
        result = cli("train", name, "--help")
        assert result.code == 0 and "--learning-rate" in result.out and "Adam's step size" in result.out


def test_envs_lists_names_and_terms():
    lines = [" ".join(line.split()) for line in cli("envs").out.splitlines()]
    assert {"brax/hopper forward, healthy, control", "gymnax/Pendulum-v1 angle, speed, control"} <= set(lines)


@pytest.mark.slow
def test_a_reader_that_stops_early_is_no_error():
    process = spawn("envs")
    process.stdout.close()
    assert process.stderr.read() == "" and process.wait() == 141


@pytest.mark.parametrize("pattern", ["constraint/*.toml", pytest.param("*/*.toml", marks=pytest.mark.slow)])
def test_the_shipped_experiments_are_valid(pattern):
    runs = [len(plan.make(experiment.read(path)).runs) for path in (ROOT / "experiments").glob(pattern)]
    assert min(runs) > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", envs.names("brax", "task", "gymnax"))
def test_gdpos_presets_and_named_groups_fit_their_tasks(name):
    named = presets.grouping(name)
    config = {"weighting": "fixed", "group_weights": {"task": 1.0} if named else {}}
    run = plan.make(experiment.Experiment(algorithm="gdpo", env=name, config=config)).runs[0]
    assert run.config.groups.keys() == named.get("groups", {}).keys()


def test_a_name_may_hold_an_equals_sign():
    typed = flags.entries("--at-most", float, ["slip=0=0.5", "power=3,v>=2=1"])
    assert typed == {"slip=0": "0.5", "power": "3", "v>=2": "1"}
