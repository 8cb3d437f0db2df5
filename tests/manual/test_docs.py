"""The manual: its links, its commands, its experiment files, its Python examples and its generated pages."""

import re
import runpy
import shlex
import shutil
import textwrap
import tomllib

import jax
import numpy as np
import pytest
from helpers import ROOT, SMALL_CONFIG, cli, summary
from markdown_it import MarkdownIt

from purejaxgdpo.cli import entry, training
from purejaxgdpo.core.errors import InputError, match_keys
from purejaxgdpo.core.settings import coerced, field_types
from purejaxgdpo.envs import registry
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import algorithm_files, grid, plan
from purejaxgdpo.runner.training import sweep

DOCS = ROOT / "docs"
REFERENCE = sorted((DOCS / "reference").glob("*.md"))
WRITTEN = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "experiments" / "README.md", *sorted(DOCS.glob("*.md"))]
SMALL_FLAGS = [f"--{name}={value}" for name, value in SMALL_CONFIG.items()]


def tokens(page):
    outer = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in outer for token in (block, *(block.children or ()))]


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    titles = [found[index + 1].content for index, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [target for target in targets if target and not target.startswith("https://")]


def commands(page):
    """The words after each `purejaxgdpo`, also where another program starts it. A bare mention is no command."""
    script = "".join(blocks(page, "sh") + blocks(page, "bash")).replace("\\\n", " ")
    lines = re.findall(r"""(?:^|[ /]|(["']))purejaxgdpo ([a-z].*?)(?(1)\1|(?=$| &&| \|))""", script, re.MULTILINE)
    spans = (token.content for token in tokens(page) if token.type == "code_inline")
    inline = [span.partition(" ")[2] for span in spans if re.match(r"purejaxgdpo [a-z]\S* ", span)]
    return [shlex.split(line, comments=True) for line in [*(line for _, line in lines), *inline]]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@each([*WRITTEN, *REFERENCE, ROOT / "CHANGELOG.md"])
def test_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        return target.exists() and (not anchor or anchor in anchors(target))

    assert [link for link in links(page) if not leads_somewhere(link)] == []


def test_the_index_leads_to_every_page():
    listed = {DOCS / link for link in links(DOCS / "index.md")}
    assert {*DOCS.glob("*.md"), *REFERENCE} - listed == {DOCS / "index.md"}


def test_the_reference_is_that_of_the_code():
    fresh = runpy.run_path(str(DOCS / "generate_reference.py"))["pages"]()
    assert sorted(fresh) == [page.name for page in REFERENCE]
    for page in REFERENCE:
        assert page.read_text("utf-8") == fresh[page.name], "Run: python docs/generate_reference.py"


def check_settings(wanted):
    """What `plan.make` checks without the environment, which takes long to build and may be the reader's own."""
    for method in map(wanted.of_method, wanted.method_names):
        config = algorithm_files.load(method.algorithm).file.Config
        coerced(config(**match_keys(method.config, field_types(config), "config field")))
        grid.checked(method.grid, config)
    registry.canonical(wanted.env)


class Parsed(Exception):
    pass


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """Puts a command through the real parser, and stops it before it works. For `train`, gives its experiment."""

    def stop(*arguments):
        raise Parsed(*arguments)

    def parsed(words):
        try:
            result = cli(*words)
        except Parsed as stopped:
            return stopped.args[0]
        assert result.code == 0 and "--help" in words, f"purejaxgdpo {shlex.join(words)}\n{result.err}"

    for command in set(entry.COMMANDS.values()) - {training.Train}:
        monkeypatch.setattr(command, "__call__", stop)
    monkeypatch.setattr(training.Train, "set_up", lambda self: None)  # So that no example looks for other hosts.
    monkeypatch.setattr(sweep, "start", stop)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "purejaxgdpo" / "algorithms" / "gdpo.py", "my_gdpo.py")
    return parsed


@each([page for page in WRITTEN if commands(page)])
def test_commands_parse(page, parse):
    for words in commands(page):
        if isinstance(wanted := parse(words), experiment.Experiment):
            check_settings(wanted)


@pytest.mark.parametrize(
    "line",
    [
        "trian gdpo --env task/point-robot",
        "train gdpo --env task/point-robot --total-stepz 1",
        "train gdpo --env task/point-robot --weighting automatic",
        "train gdpo --env task/pointy-robot",
        "export runs/a --greedy",
    ],
)
def test_a_wrong_command_would_be_noticed(line, parse, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f'```sh\nssh host --command "purejaxgdpo {line}"\n```\n', "utf-8")
    with pytest.raises((AssertionError, InputError)):
        test_commands_parse(page, parse)


def experiments(page):
    """A block that shows only part of a file is taken to be about gdpo on hopper."""
    tables = ({"algorithm": "gdpo", "env": "brax/hopper", **tomllib.loads(text)} for text in blocks(page, "toml"))
    return [experiment.from_table(table, ROOT) for table in tables]


@each([page for page in WRITTEN if blocks(page, "toml")])
def test_experiment_files_load(page):
    for wanted in experiments(page):
        check_settings(wanted)


@pytest.mark.slow
def test_terms_metrics_and_options_are_those_of_the_environment(parse):
    shown = [x for page in WRITTEN for x in (*experiments(page), *map(parse, commands(page)))]
    usual = [x for x in shown if isinstance(x, experiment.Experiment) and re.match("brax|task|gymnax", x.env)]
    assert len(usual) > 20
    for wanted in usual:
        plan.make(wanted)


# The Python examples.


def test_every_python_example_has_a_test():
    tested = {"README", "python", "your-environment", "forking", "fronts", "networks", "papers"}
    tested |= {"tutorial", "deploying"}  # In tests/legged.
    assert {page.stem for page in WRITTEN if blocks(page, "python")} == tested


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def examples(name, which=slice(None)):
    """Runs a page's Python blocks one after the other, and gives their variables."""
    variables = {}
    exec("\n".join(blocks(DOCS / name, "python")[which]), variables)
    return variables


def train_as_printed(name, folder, *more):
    (words,) = (words for words in commands(DOCS / name) if words[0] == "train" and folder in words)
    assert cli(*words, *more).code == 0


@pytest.mark.slow
def test_the_readmes_script_leaves_a_folder_that_reports(elsewhere):
    examples("../README.md")
    assert min(run["goal_rate"] for run in summary(elsewhere / "runs/script")["runs"]) > 0.9
    assert cli("report", "runs/script").code == 0


@pytest.mark.slow
def test_population_based_training_learns_and_compiles_once():
    made = runpy.run_path(str(ROOT / "examples" / "pbt.py"))
    assert made["generation"]._cache_size() == 1
    assert len(jax.tree.leaves(made["states"])[0].sharding.device_set) == jax.device_count()
    assert np.median(made["scores"]) > 10  # Reaching the goal pays 10.


@pytest.mark.slow
def test_the_training_examples_learn_and_the_grid_trades_angle_for_effort(elsewhere):
    made = examples("python.md", slice(-1))
    assert made["next_piece"]._cache_size() == 1 and made["study"].best_value > -250
    assert made["by_gravity"]["return"][0] != made["by_gravity"]["return"][1]
    assert (np.nanmean(made["returns"][:, :15], axis=1) < -800).all()
    assert (np.nanmean(made["returns"][:, -15:], axis=1) > -250).all()
    control, angle = made["results"]["rewards/control"], made["results"]["rewards/angle"]
    assert control[0] < control[1] and angle[0] > angle[1]


@pytest.mark.slow
def test_the_loaded_pendulum_policy_brakes(elsewhere, optimised):
    train_as_printed("python.md", "runs/pendulum")
    made = examples("python.md", slice(-1, None))
    assert -2 <= made["greedy"].item() < 0 and -2 <= made["sampled"].item() <= 2
    assert made["policy"]([1.0, 0, 0], jax.random.key(0)) != made["policy"]([1.0, 0, 0])  # Where no bound holds both.


@pytest.mark.slow
def test_the_thermostat_holds_its_temperature(elsewhere, optimised):
    (elsewhere / "thermostat.py").write_text(blocks(DOCS / "your-environment.md", "python")[0], "utf-8")
    train_as_printed("your-environment.md", "runs/thermostat")
    (run,) = summary(elsewhere / "runs" / "thermostat")["runs"]
    assert run["metrics"]["temperature"] == pytest.approx(20, abs=0.5)


@pytest.mark.slow
def test_the_added_weighting_fades_the_lesser_group_in(elsewhere):
    branch, fixed = (
        textwrap.indent(blocks(DOCS / "forking.md", "python")[0], "    "),
        '    if config.weighting == "fixed":',
    )
    original = (ROOT / "purejaxgdpo" / "algorithms" / "gdpo.py").read_text("utf-8")
    fork = original.replace(fixed, branch + fixed).replace('Literal["auto",', 'Literal["auto", "fade_in",')
    (elsewhere / "my_gdpo.py").write_text(fork, "utf-8")
    flags = "--weighting fade_in --group-weights energy=0.3 --warmup-steps 0 --out run"
    train_as_printed("forking.md", "./my_gdpo.py", *SMALL_FLAGS, *flags.split())
    logged = np.genfromtxt("run/metrics.csv", delimiter=",", names=True, deletechars="")
    np.testing.assert_allclose(logged["groups/energy/weight"], 0.3 * np.arange(12) / 12, rtol=1e-3)


@pytest.mark.slow
def test_the_fronts_example_acts_by_its_preference(elsewhere):
    # The thermostat, with the cheetah's terms, compiles far sooner.
    source = blocks(DOCS / "your-environment.md", "python")[0].replace("comfort", "forward").replace("power", "control")
    (elsewhere / "cheetah.py").write_text(source, "utf-8")
    assert cli("train", "gdpo-front", "--env", "cheetah.py:make", *SMALL_FLAGS, "--out", "runs/cheetah").code == 0
    made = examples("fronts.md")
    assert made["policy"].preference == {"control": 0, "forward": 1}
    assert made["fast"] != made["gentle"]


@pytest.mark.slow
def test_the_memory_example_remembers_its_cue(elsewhere, optimised):
    train_as_printed("networks.md", "runs/memory")
    made = examples("networks.md")
    assert made["step"].rewards["reward"] == 1 and all(x.any() for x in jax.tree.leaves(made["memory"]))


@pytest.mark.slow
def test_the_tables_example_has_a_row_for_each_run(elsewhere, capsys):
    for name in ("gdpo", "ppo"):
        assert cli("train", name, "--env", "task/point-robot", *SMALL_FLAGS, "--out", f"runs/{name}").code == 0
    capsys.readouterr()
    final = examples("papers.md")["final"]
    assert final["return"].tolist() == [summary(elsewhere / "runs" / x)["runs"][0]["return"] for x in ("gdpo", "ppo")]
    assert re.search(r"^ppo +0\.001 ", capsys.readouterr().out, re.MULTILINE)
