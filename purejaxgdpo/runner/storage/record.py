"""Writing what a run folder knows from its start: the settings, the code, the versions and the runs."""

import dataclasses
import os
import platform
import shutil
import uuid
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

from purejaxgdpo import user_code
from purejaxgdpo.core import budget, rewards, training
from purejaxgdpo.envs import Env, description, registry, robots
from purejaxgdpo.envs.adapters import legged_adapter, menagerie
from purejaxgdpo.envs.backends import kernel_use
from purejaxgdpo.envs.probe import reading
from purejaxgdpo.envs.protocol import runtime
from purejaxgdpo.runner import experiment
from purejaxgdpo.runner.experiment import Experiment
from purejaxgdpo.runner.experiment.algorithm_files import Algorithm
from purejaxgdpo.runner.experiment.plan import Plan, Run
from purejaxgdpo.runner.storage import code_copies
from purejaxgdpo.runner.storage.folder import FORMAT, Folder, write_json
from purejaxgdpo.runner.storage.schema import PolicyEntry, Program, Record
from purejaxgdpo.user_code import Project
from purejaxgdpo.user_code.aliases import Aliases

_PACKAGES = "purejaxgdpo jax jaxlib flax optax distrax gymnax brax mujoco mujoco-mjx numpy"


def versions(env: str) -> dict[str, str]:
    packages = (*_PACKAGES.split(), *["playground"] * env.startswith("playground/"))
    return {"python": platform.python_version(), **{name: metadata.version(name) for name in packages}}


def value_heads(algorithm: Algorithm, run: Run) -> dict[str, list[str]]:
    """What a run's critic predicts: the terms behind each of its heads."""
    if space := algorithm.preference_space(run.config, run.env):
        groups = space.groups
    elif algorithm.file.make_groups:
        groups = algorithm.file.make_groups(run.config, run.env)
    elif run.fields.groups is None:
        return {"all": list(run.env.terms)}
    else:
        groups = rewards.partition(run.env.terms, run.fields.groups, run.env.remainder_term)
        groups = groups.with_limits(run.limits)
    return {name: np.array(run.env.terms)[groups.membership[:, i]].tolist() for i, name in enumerate(groups.names)}


def uses_kernel(run: Run) -> bool:
    with training.precision(run.config):
        return kernel_use.build(run.program_env()(run.env_floats))


def to_share(plan: Plan) -> tuple[Plan, dict[Project, Aliases]]:
    """The plan with aliases for its paths, and the user's projects. Ask once their code has been traced."""
    settings, projects, names = plan.experiment, {}, Aliases()
    env = settings.env
    if parts := registry.file_and_function(env):
        source = user_code.original(parts[0])
        code_copies.draw_once(source, plan.runs[0].env)
        methods = map(settings.of_method, plan.algorithms)
        options = jax.tree.leaves([[method.env_options, method.grid] for method in methods])
        names = projects[source.project] = code_copies.aliases_for(source.project, options)
        env = f"{names.of(parts[0])}:{parts[1]}".removesuffix(":")

    def stored_name(algorithm: Algorithm) -> str:
        if not algorithm.name.endswith(".py"):
            return algorithm.name
        project = algorithm.source.project
        return str(projects.setdefault(project, code_copies.aliases_for(project)).of(algorithm.source.path))

    hidden = Experiment(**names.hide(vars(settings)))
    for name, method in hidden.methods.items():
        method["algorithm"] = stored_name(plan.algorithms[name])
    hidden = dataclasses.replace(hidden, env=env, algorithm=stored_name(plan.algorithm))
    runs = [run._replace(grid=names.hide(run.grid)) for run in plan.runs]
    return plan._replace(experiment=hidden, runs=runs), projects


def write(
    folder: Folder,
    plan: Plan,
    projects: Mapping[Project, Aliases],
    kernels: Sequence[bool],
    policies: Sequence[PolicyEntry],
) -> None:
    settings = plan.experiment
    text = experiment.dumps(settings)
    folder.experiment.write_text(text, encoding="utf-8")
    for path in {algorithm.source.path for algorithm in plan.algorithms.values() if algorithm.is_built_in}:
        shutil.copyfile(
            path, folder.algorithm.with_stem(f"algorithm-{path.stem}") if settings.methods else folder.algorithm
        )
    record: Record = {
        "format": FORMAT,
        "id": uuid.uuid4().hex[:16],
        "algorithm": settings.algorithm,
        "built_in": settings.algorithm if plan.algorithm.is_built_in else None,
        "env": settings.env,
        "versions": versions(settings.env),
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
            "system": f"{platform.system()} {platform.machine()}",
        },
        "preset_size": settings.preset_size,
        "kernel": all(kernels),
        "x64": jax.config.values["jax_enable_x64"],
        "experiment": text.split("\n"),
        "sources": code_copies.store(folder, projects),
        "programs": [
            _program(plan.algorithms[runs[0].method], runs[0], kernel, policy, projects)
            for runs, kernel, policy in zip(plan.programs, kernels, policies, strict=True)
        ],
        "runs": [{**run.identity(), "program": run.program} for run in plan.runs],
    }
    write_json(folder.record, record)


def _program(
    algorithm: Algorithm, run: Run, kernel: bool, policy: PolicyEntry, projects: Mapping[Project, Aliases]
) -> Program:
    space = algorithm.preference_space(run.config, run.env)
    return {
        "terms": {term: float(weight) for term, weight in run.env.reward_weights.items()},
        "task": list(run.task),
        "robot": robots.robot(run.env) is not None,
        "value_heads": value_heads(algorithm, run),
        "objectives": list(space.objectives) if space else [],
        "matmul_precision": run.fields.matmul_precision,
        "physics_precision": runtime(run.env).precision or run.fields.matmul_precision,
        "warp": runtime(run.env).on_warp,
        "mirror": run.env.policy_mirror is not None,
        "menagerie": Aliases().hide(meshes := runtime(run.env).menagerie),
        "menagerie_commit": meshes and menagerie.commit(Path(meshes)),
        "updates": run.updates,
        "warmup_updates": budget.warmup_updates(run.config, run.env),
        "steps_per_update": run.steps_per_update,
        "environment": description.describe(run.env),
        "metrics": {name: run.env.metric_units.get(name) for name in run.env.metric_names},
        "remainder": run.env.remainder_term,
        "varied": list(run.env_floats),
        "kernel": kernel,
        "policy": policy,
        "controller": _controller(run.env, projects),
        "reading": dataclasses.asdict(read.reading) if (read := reading.layer_of(run.env)) else None,
    }


def _controller(env: Env, projects: Mapping[Project, Aliases]) -> dict[str, str] | None:
    """The metadata of its export, with the place of the robot's model file in the run folder."""
    if not ((task := legged_adapter.task_of(env)) and (controller := legged_adapter.controller_of(env))):
        return None
    file = Path(os.path.normpath(task.robot.file.path.absolute()))
    copies = [names.of(file) for project, names in projects.items() if file in project.reads.stamps]
    return controller.as_metadata() | ({"model_file": f"sources{copies[0]}"} if copies else {})
