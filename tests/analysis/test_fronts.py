"""Using a trained front: `front`, `pick`, the commands that take a preference, and the report."""

import dataclasses
import json
import re
import shlex
import shutil

import jax
import moocore
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from helpers import PROBES, cli, summary, swipe
from probes import Dial

import purejaxgdpo
from purejaxgdpo import envs
from purejaxgdpo.analysis import results
from purejaxgdpo.analysis.fronts import measuring
from purejaxgdpo.analysis.report import front_plot
from purejaxgdpo.core import training
from purejaxgdpo.core.contract import Policy
from purejaxgdpo.envs.rollout import episodes

UP, DOWN = "</script><b>up", "it's down, ok"
SETTINGS = {"total-steps": 4e4, "num-envs": 64, "rollout-steps": 8, "hidden-sizes": 16, "learning-rate": 1e-2}


@pytest.fixture(scope="module")
def dial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fronts") / "a dial"
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    result = cli("train", "gdpo-front", "--env", f"{PROBES}:Dial", *flags, "--initial-std", 0.5, "--out", folder)
    assert result.code == 0 and "no known symptom" in result.out and "purejaxgdpo front" in result.out
    return folder


def exported_action(path, **more):
    feed = {"observation": np.zeros((1, 1), np.float32)} | {k: np.array([x], np.float32) for k, x in more.items()}
    return onnxruntime.InferenceSession(path).run(None, feed)[0].item()


def test_front_gives_every_point_and_their_scores(dial):
    (run,) = json.loads(cli("front", dial, "--json", "--reference", f"{UP}=-1", f"{DOWN}=-1").out)["runs"]
    assert run["id"] == 0 and len(run["points"]) == 101
    for point in run["points"]:
        best = 0.5 * (point["preference"][UP] - point["preference"][DOWN])
        assert point["metrics"]["dial"] == pytest.approx(best, abs=0.07)
        assert point["rewards"][UP] == pytest.approx(-((point["metrics"]["dial"] - 0.5) ** 2), abs=0.01)
        assert point["non_dominated"] or abs(best) > 0.4
    assert run["hypervolume"] == pytest.approx(5 / 6, abs=0.015)  # The area above √x + √y = 1 in the unit square.
    assert run["expected_utility"] == pytest.approx(-1 / 6, abs=0.01)  # The mean of −w (1 − w).
    assert "hypervolume" in cli("front", dial).out


def test_pick_finds_the_best_within_a_limit_or_says_that_nothing_fits(dial):
    picked = json.loads(cli("pick", dial, "--maximize", UP, "--at-most", "dial=0.2", "--json").out)
    assert picked["fits"] and 0.17 < picked["targets"]["dial"]["value"] <= 0.2
    assert picked["preference"][UP] == pytest.approx(0.7, abs=0.07)
    least = cli("pick", dial, "--minimize", "dial", "--at-least", f"rewards/{UP}=-0.25")
    assert cli(*shlex.split(least.out.partition("To export it: purejaxgdpo")[2])).code == 0
    assert exported_action(dial / "policy.onnx") == pytest.approx(0, abs=0.04)
    nothing = cli("pick", dial, "--maximize", UP, "--at-least", "dial=0.9")
    assert nothing.code == 1 and "Nothing on this front fits" in nothing.out and "not met" in nothing.out


def test_evaluate_load_policy_and_export_follow_a_preference(dial, tmp_path):
    assert json.loads(cli("evaluate", dial, "--json").out)["runs"] == summary(dial)["runs"]
    words = ["--preference", f"{UP}=30", "--preference", f"{DOWN}=10"]
    (run,) = json.loads(cli("evaluate", dial, "--json", "--greedy", *words).out)["runs"]
    assert run["metrics"]["dial"] == pytest.approx(0.25, abs=0.07)
    policy = purejaxgdpo.load_policy(dial, preference={UP: 3, DOWN: 1})
    assert policy.preference == {UP: 0.75, DOWN: 0.25}
    leaning, lowest = policy([0.0]).item(), policy([0.0], preference={DOWN: 1}).item()
    assert (leaning, lowest) == pytest.approx((0.25, -0.5), abs=0.07)

    assert cli("export", dial, *words, "--out", tmp_path / "fixed.onnx").code == 0
    assert exported_action(tmp_path / "fixed.onnx") == pytest.approx(leaning, abs=1e-5)
    assert cli("export", dial, *words, "--preference-input", "--out", tmp_path / "live.onnx").code == 0
    live = [exported_action(tmp_path / "live.onnx", preference=x) for x in ([6, 2], [0, 1], [0, 0])]
    assert live == pytest.approx([leaning, lowest, leaning], abs=1e-5)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["export", "--preference", "sideways=1"], "Unknown objective 'sideways'"),
        (["render", "--preference", f"{UP}=-1"], "is negative"),
        (["evaluate", "--preference", f"{UP}=0", f"{DOWN}=0"], "all zeros"),
        (["export", "--preference", f"{UP}=nan"], "finite"),
        (["export", "--preference", f"{UP}=0,5"], "comma"),
        (["export", "--preference", f"{UP}=1", f"{UP}=2"], "twice"),
        (["export", "--preference"], "needs a value"),
        (["front", "--run", "1"], "has no run 1"),
        (["front", "--reference", "0"], "a value for each objective"),
        (["pick"], "one of --maximize"),
        (["pick", "--maximize", "dail"], "Did you mean 'dial'"),
        (["pick", "--maximize", "dial", "--at-most", "dial=0", "--at-least", "dial=1"], "contradict"),
    ],
)
def test_wrong_input_gets_a_message(dial, words, cause):
    result = cli(words[0], dial, *words[1:])
    assert result.code == 2 and cause in result.err


@pytest.mark.parametrize("words", [["front"], ["export", "--preference", "energy=1"], ["export", "--preference-input"]])
def test_another_algorithms_run_has_no_front(finished, tmp_path, words):
    result = cli(words[0], shutil.copytree(finished, tmp_path / "run"), *words[1:])
    assert result.code == 2 and "gdpo-front" in result.err


def test_the_report_holds_the_front_and_keeps_names_as_text(dial):
    assert cli("report", dial).code == 0
    page = (dial / "report.html").read_text("utf-8")
    assert 'class="front"' in page and "Plotly.react" in page and UP not in page and "<script src" not in page
    (shown,) = re.findall(r'<script type="application/json">(.*?)</script>', page)
    assert json.loads(shown)["episodes"] == 16 and "the mean of 16 episodes" in page


def test_a_front_opens_with_the_objectives_that_were_named_or_that_conflict(finished):
    (method,) = results.load([finished])
    terms = list(method.program["terms"])
    program = method.program | {"objectives": sorted(terms), "value_heads": {term: [term] for term in terms}}
    noise = np.random.default_rng(0).normal(size=(50, len(terms)))
    table = pd.DataFrame(noise, columns=[f"rewards/{term}" for term in terms])
    table["rewards/energy"] -= 3 * table["rewards/progress"]
    method = dataclasses.replace(method, program=program)
    assert front_plot.usual_axes(method, table) == ["rewards/progress", "rewards/energy"]
    method = dataclasses.replace(method, config=method.config | {"objectives": ["smoothness", "collision"]})
    assert front_plot.usual_axes(method, table) == ["rewards/smoothness", "rewards/collision"]


@pytest.mark.slow
def test_a_fronts_points_and_commands_follow_the_chosen_axes(dial, browse, tmp_path, monkeypatch):
    monkeypatch.chdir(dial.parent)
    assert cli("report", dial, "--objectives", UP, "dial", "--out", tmp_path).code == 0
    assert not list(tmp_path.glob("report_files/pareto.*"))
    page = browse(tmp_path / "report.html", 390)
    plot = page.locator(".front .plot")
    for way, sign in (("more is better", 1), ("less is better", -1)):
        page.select_option(".up-way", label=way)
        x, y, symbols = plot.evaluate("({ data: [seed] }) => [seed.x, seed.y, seed.marker.symbol]")
        unbeaten = moocore.is_nondominated(np.transpose([x, y]) * [1, sign], maximise=True, keep_weakly=True)
        assert [symbol == "circle" for symbol in symbols] == unbeaten.tolist()
        assert (unbeaten.mean() > 0.8) == (sign < 0)

    plot.scroll_into_view_if_needed()
    dot, before = page.locator(".scatterlayer .point").nth(50).bounding_box(), page.evaluate("scrollY")
    swipe(page, dot["x"], dot["y"], down=100)
    assert page.evaluate("scrollY") < before - 50 and page.locator(".chosen").is_hidden()
    dot = page.locator(".scatterlayer .point").nth(50).bounding_box()
    page.touchscreen.tap(dot["x"] + 25, dot["y"] + 25)
    index = int(page.locator("select.point").input_value().split()[1])
    assert abs(index - 50) < 8
    picked = json.loads(cli(*shlex.split(page.locator(".pick").text_content())[1:], "--json").out)
    assert picked["fits"] and picked["metrics"]["dial"] == pytest.approx(y[index], abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "scheme"), [(1280, "light"), (390, "dark")])
def test_the_front_can_be_explored_offline_in_a_browser(dial, browse, width, scheme, tmp_path, monkeypatch):
    monkeypatch.chdir(dial.parent)
    assert cli("report", dial, "--objectives", "dial", f"rewards/{UP}", "--out", tmp_path).code == 0
    assert str(dial.parent) not in (tmp_path / "report.html").read_text("utf-8")
    page = browse(tmp_path / "report.html", width, scheme)
    assert page.locator(".xtitle").text_content() == "dial" and not page.locator(".modebar-btn").count()
    page.select_option(".across", label=f"share of {UP}")
    page.select_option(".up", label="dial")
    dots = page.locator(".scatterlayer .point")
    assert page.locator(".ytitle").text_content() == "dial" and dots.count() == 101
    dots.nth(75).click(force=True)
    page.wait_for_selector(".chosen:visible")
    clicked = page.locator(".command").text_content()
    page.locator("select.point").press("ArrowDown")
    command = page.locator(".command").text_content()
    shown = page.locator(".chosen tr", has=page.get_by_text("dial", exact=True)).locator("td").last.text_content()
    assert command != clicked and dots.count() == 102  # With the ring that marks it.

    page.goto("about:blank")
    page.go_back()
    assert page.locator(".xtitle").text_content() == page.locator(".across :checked").text_content() == f"share of {UP}"
    assert page.locator(".command").text_content() == command
    assert cli(*shlex.split(command)[1:], "--out", tmp_path / "chosen.onnx").code == 0
    # The page has a mean over these observations, and the next point is 0.01 away.
    key, count = jax.random.fold_in(training.evaluation_key(jax.random.key(0)), 0), measuring.EPISODES
    trial = episodes.begin_trial(Dial(), Policy(None), key, np.arange(count), count)
    seen = np.asarray(trial.episodes.observation)
    (actions,) = onnxruntime.InferenceSession(tmp_path / "chosen.onnx").run(None, {"observation": seen})
    assert actions.mean() == pytest.approx(float(shown), abs=1e-3)


@pytest.mark.slow
def test_deep_sea_treasures_front_is_found_and_filmed(tmp_path, optimised):
    assert cli("train", "gdpo-front", "--env", "task/deep-sea-treasure", "--out", tmp_path / "run").code == 0
    (run,) = json.loads(cli("front", tmp_path / "run", "--episodes", 1, "--json").out)["runs"]
    found = np.array([[point["rewards"]["treasure"], point["rewards"]["time"]] for point in run["points"]])
    assert moocore.hypervolume(found, ref=[0, -25], maximise=True) > 0.97 * 401.8
    assert np.isin(found[:, 0].round(1), envs.make("task/deep-sea-treasure").pareto_front[:, 0].round(1)).all()
    asked = ["pick", tmp_path / "run", "--maximize", "treasure", "--at-least"]
    assert json.loads(cli(*asked, "rewards/time=-4", "--json").out)["rewards"]["treasure"] == pytest.approx(8.2)
    assert "limit rewards/time" in cli(*asked, "time=-4").err
    assert cli("render", tmp_path / "run", "--preference", "treasure=1").code == 0
