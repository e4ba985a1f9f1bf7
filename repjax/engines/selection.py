"""Which engine can run a policy in an environment."""

from typing import Any

from .._config.options import ENGINES
from .._config.parameters import MAX_INT, contains_tracer
from .._xla.keys import KeyStreams
from ..errors import ImpossibleError, InputError, as_choice, format_value
from ..linalg import get_machine_epsilon
from ..metrics.metric import Metrics
from ..protocols import Environment, Policy
from ..protocols.play_order import PlayOrder
from ..protocols.wrapper import wrap_for_round_engine
from .engine import Engine, LoopBounds
from .feature_scales import check_feature_scales
from .holds import HoldEngine
from .recorder import CheckpointRecorder
from .rounds import RoundEngine
from .tasks import TaskEngine


def select_engine(policy: Policy, env: Environment, engine: str, metrics: Metrics = ()) -> str:
    """Resolve `engine` to "tasks" or "rounds". "auto" means "tasks" whenever that is exact."""
    as_choice("engine", engine, ENGINES)
    _check_instance("policy", policy, Policy, "repjax.policies.SeqRepL()")
    _check_instance("env", env, Environment, "repjax.envs.Subspace()")
    env._base_env._check_policy(policy)
    check_feature_scales(policy, env._base_env)
    obstacle = find_task_engine_obstacle(policy, env, metrics)
    if engine == "tasks" and obstacle:
        raise ImpossibleError(f'engine = "tasks" would not be exact: {obstacle}. Use "auto".')
    if engine != "rounds" and not obstacle:
        return "tasks"
    _check_round_count(env, obstacle)
    return "rounds"


def find_task_engine_obstacle(
    policy: Policy, env: Environment, metrics: Metrics = ()
) -> str | None:
    """Return why the task engine would not be exact, or None if it would be."""
    if env.problem._play_order is PlayOrder.ARRIVALS:
        return "the tasks arrive at random"
    for metric in metrics:
        if metric._measures_rounds:
            return f"the metric {metric._name} measures every round"
    policy_obstacle = policy._get_capabilities().skip_obstacle
    return policy_obstacle or env._base_env._get_capabilities().skip_obstacle


def create_engine(
    name: str, bounds: LoopBounds, metrics: Metrics, policy: Any, env: Any, keys: KeyStreams
) -> Engine[CheckpointRecorder]:
    """Instantiate the engine whose `name` `select_engine` returned for `policy` and `env`."""
    if name == "rounds":
        return RoundEngine(wrap_for_round_engine(policy), env, keys, bounds, metrics)
    if policy._get_capabilities().has_phases:
        return TaskEngine(policy, env, keys, bounds, metrics)
    return HoldEngine(policy, env, keys, bounds, metrics)


def _check_instance(name: str, value: object, base: type, example: str) -> None:
    if not isinstance(value, base):
        raise InputError(
            f"{name} = {value!r} is not an instance of repjax.protocols.{base.__name__}. "
            f"Pass one, such as {example}."
        )


def _check_round_count(env: Environment, task_engine_obstacle: str | None) -> None:
    """The round engine counts rounds both as 32-bit integers and as floats."""
    problem = env.problem
    max_rounds = min(MAX_INT, round(2 / get_machine_epsilon()))
    if contains_tracer(problem._round_count) or problem._round_count <= max_rounds:
        return
    name = "tau·N" if problem._play_order is PlayOrder.ARRIVALS else "N"
    reason = f" (it is needed because {task_engine_obstacle})" if task_engine_obstacle else ""
    alternative = "" if max_rounds == MAX_INT else ', or dtype = "float64"'
    raise ImpossibleError(
        f"{name} = {format_value(problem._round_count)} is more rounds than the round engine can "
        f"count{reason}. Use {name} <= {max_rounds}{alternative}."
    )
