"""The commands that show results, and what training prints at its end."""

import contextlib
import importlib.util
import json
import shlex
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import tyro

from purejaxgdpo.cli import flags, paths, tables
from purejaxgdpo.core.errors import InputError
from purejaxgdpo.runner.experiment import Episodes
from purejaxgdpo.runner.storage.folder import FORMAT, Folder, write_json
from purejaxgdpo.runner.storage.schema import Summary

_MOST_FINDINGS = 8


@dataclass
class Evaluate:
    """Play fresh episodes with each run's policy."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    episodes: Episodes | None = None  # None: as many as the final evaluation had.
    greedy: bool = False  # Take the most likely action, instead of sampling.
    json: bool = False  # Print {"runs": [...]}, as in summary.json.
    preference: flags.Pairs = None  # For gdpo-front, as in forward=3 control=1. None: equal shares.
    checkpoint: flags.Checkpoint = "last"
    env_options: flags.Options = None
    out: Path | None = None  # Also write a row for each run to this .csv, .md or .tex file.

    def __call__(self) -> None:
        folder = Folder(self.folder)
        folder.read_record()
        table = self.out and paths.target(self.out, self.folder, "results.csv", ".md", ".tex")
        how = self.greedy, self.preference, self.checkpoint, self.env_options or {}
        from purejaxgdpo.runner.evaluation import trained
        from purejaxgdpo.runner.training import hosts

        hosts.configure()
        with contextlib.redirect_stdout(sys.stderr):  # What a user's code prints is no part of the result.
            runs = trained.evaluate(folder, self.episodes, *how)
        print(json.dumps({"runs": runs}, indent=1) if self.json else tables.results(runs, folder.units()))
        if table:
            from purejaxgdpo.analysis import files, tidy

            rows = tidy.final_rows(runs, "greedy" if self.greedy else "sampled")
            with paths.writing(table, "evaluate") as draft:
                settings = ({"method": run["method"]} | run["grid"] if "method" in run else run["grid"] for run in runs)
                files.write_table([own | row for own, row in zip(settings, rows, strict=True)], draft)


@dataclass
class Export:
    """Write a policy, with its normaliser and its action mapping, as ONNX."""

    folder: tyro.conf.Positional[Path]  # The run folder.
    out: Path | None = None  # An .onnx file, or a folder for policy.onnx. None: the run folder.
    run: int = 0  # Which of its runs.
    preference: flags.Pairs = None  # For gdpo-front, as in forward=3 control=1. None: equal shares.
    preference_input: bool = False  # Keep the preference as an input of the model, to change it while it runs.
    checkpoint: flags.Checkpoint = "last"

    def __call__(self) -> None:
        record = Folder(self.folder).read_record()
        if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
            raise InputError('export needs an extra. In the checkout, run: pip install ".[onnx]"')
        from purejaxgdpo.analysis.export import onnx_file, onnx_graph
        from purejaxgdpo.runner.evaluation import trained

        policy = trained.load_policy(self.folder, self.run, self.preference, self.checkpoint)
        path = paths.target(self.out, self.folder, "policy.onnx")
        replaced = ", in place of the file that was there" * path.exists()
        controller = record["programs"][record["runs"][self.run]["program"]].get("controller") or {}
        with paths.writing(path, "export") as draft:
            difference = onnx_file.write(policy, draft, self.preference_input, controller)
        print(f"Wrote {path}{replaced}. Its actions are within {difference:.0e} of JAX's.")
        if controller:
            print(f"Its metadata has all that a controller needs. Try it: purejaxgdpo drive {shlex.quote(str(path))}")
        if onnx_graph.memory_size(policy):
            print("Its input `memory` is zeros at an episode's start, and after that its last `next_memory`.")
        if self.preference_input:
            print(f"Its input `preference` has a weight for each of: {', '.join(policy.preference)}.")
        elif policy.preference:
            print(f"Its preference: {', '.join(f'{name}={share:.4g}' for name, share in policy.preference.items())}")


def show_training(summary: Summary, folder: Folder) -> None:
    from purejaxgdpo.analysis import curves, diagnosis, files, results

    methods, plot = results.load([folder.path]), folder.path / "curves.png"
    findings = diagnosis.diagnose(methods)
    diagnosed = summary | {"diagnosis": [finding._asdict() for finding in findings]}
    if summary["format"] == FORMAT and diagnosed != summary:  # What an earlier release finished stays as it is.
        write_json(folder.summary, diagnosed)

    is_front = any(program["objectives"] for program in folder.read_record()["programs"])
    print("With equal shares of the objectives:\n" * is_front + tables.results(summary["runs"], folder.units()))
    print(
        f"{summary['steps_per_second']:,} steps/s: {summary['train_seconds']:.0f} s of training, "
        f"after {summary['compile_seconds']:.0f} s of compiling."
    )
    with paths.writing(plot, "train") as draft:
        files.write_figure(curves.learning_curves(methods), draft)
    print(f"Learning curves: {plot}")
    if automatic := [x for x in methods if x.config.get("weighting") == "auto" or x.targets]:
        with paths.writing(folder.path / "weights.png", "train") as draft:
            files.write_figure(curves.weight_curves(automatic), draft)
        print(f"Weights: {folder.path / 'weights.png'}")
    print("Diagnosis:" if findings else "Diagnosis: no known symptom.")
    for method in [] if findings else methods[:_MOST_FINDINGS]:
        grounds = f"{method.label}: " * (len(methods) > 1) + diagnosis.grounds(method)
        print(textwrap.fill(grounds, 100, initial_indent="  ", subsequent_indent="  "))
    for finding in findings[:_MOST_FINDINGS]:
        print(f"- {finding}")
    if len(findings) > _MOST_FINDINGS:
        print(f"...and {len(findings) - _MOST_FINDINGS} more, in `purejaxgdpo report`.")
    if folder.kept.exists():
        print("For each run's best policy, add --checkpoint best to evaluate, watch or export.")
    if is_front:
        print(f"For the other trade-offs: purejaxgdpo front {shlex.quote(str(folder.path))}")
