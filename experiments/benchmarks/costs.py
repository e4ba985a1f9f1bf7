"""What each built-in policy, prior and belief costs, as the manual's table.

Name some of them to time only those.
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from measuring import get_peak_gigabytes, measure_seconds

import repjax
from repjax import beliefs
from repjax._config import registry
from repjax.envs import WCST, Arms, Parallel, Subspace
from repjax.policies import LinTS, LinUCB
from repjax.protocols import Environment, ParallelPolicy, Policy
from repjax.protocols.arrival import bind_for_problem

DIMENSIONS = 8, 32
SEED_COUNT = 256
EAGER_ROUND_COUNT = 20


def make_many_tasks(d: int) -> Environment:
    return Subspace(d=d, r=2, N=10**5, tau=100)


def make_few_tasks(d: int) -> Environment:
    return Subspace(d=d, r=2, N=10**4, tau=4)


def make_fixed_arms(d: int) -> Environment:
    return Arms(d=d, r=2, K=40, N=10**6, tau=2)


def make_unit_ball(d: int) -> Environment:
    return Subspace(d=d, r=2, N=100, tau=4)


def make_fresh_arms(d: int, **parameters: str) -> Environment:
    return Arms(d=d, r=2, K=10, fresh=True, N=100, tau=4, **parameters)


def make_policy(name: str) -> Policy:
    return registry.resolve_name(name, registry.POLICIES)()


PHASED_POLICIES = (
    "re",
    "rt",
    "oracle",
    "seqrepl",
    "seqrepl_told",
    "adarepl",
    "autorepl",
    "boss",
    "bress",
)
FORGETTING_BELIEFS = beliefs.Discounted(0.99), beliefs.Window(50), beliefs.Restart(50)
ROWS: dict[str, tuple[Policy, Callable[[int], Environment]]] = {
    **{f"`{name}`": (make_policy(name), make_many_tasks) for name in (*PHASED_POLICIES, "e2tc")},
    "`pege`": (make_policy("pege"), make_few_tasks),
    "`phased_elimination`": (make_policy("phased_elimination"), make_fixed_arms),
    "`lints`, lazy": (LinTS(lazy=0.3), make_few_tasks),
    **{f"`{name}`, ball": (make_policy(name), make_unit_ball) for name in ("lints", "linucb")},
    **{
        f"`{name}`": (make_policy(name), make_fresh_arms)
        for name in ("random", "lints", "linucb", "e2d", "mlingreedy", "trace_norm")
    },
    **{
        f"`{name}`": (LinTS(prior=name), make_fresh_arms)
        for name in registry.PRIORS
        if name != "isotropic"
    },
    **{
        f"`{registry.get_registered_name(type(belief))}`": (LinUCB(belief=belief), make_fresh_arms)
        for belief in FORGETTING_BELIEFS
    },
    "`laplace`": (LinTS(belief="laplace"), partial(make_fresh_arms, rewards="clicks")),
    **{
        f"`{name}`": (make_policy(name), lambda d: WCST())
        for name in ("wcst_rep", "tabular_q", "dqn")
    },
}


def measure_warm_seconds(run: Callable[[], object]) -> float:
    """Return the faster of two calls, after one call that compiles."""
    run()
    return min(measure_seconds(run) for _ in range(2))


def measure_eager_round(policy: Policy, env: Environment) -> float:
    """Return the seconds of `act` and `step` for one seed, in a Python loop without `jit`."""
    key = jax.random.key(0)
    env_state = env.begin_context(env.init(key), jnp.int32(0), key)
    policy = bind_for_problem(policy, env.problem)._with_arms(env._get_fixed_arms(env_state))
    initial_state = policy.init(key)
    if policy.told:
        initial_state = policy.tell(initial_state, env.basis(env_state), key)
    initial_state = policy.begin_task(initial_state, key)
    observation = env.observe(env.begin_task(env_state, jnp.int32(0), key))
    reward = policy.act(initial_state, observation, key).sum(axis=-1)

    def play_rounds() -> object:
        state = initial_state
        for _ in range(EAGER_ROUND_COUNT):
            state = policy.step(state, observation, policy.act(state, observation, key), reward)
        return state

    return measure_warm_seconds(play_rounds) / EAGER_ROUND_COUNT


def measure_row(name: str) -> list[str]:
    """Return a table row: µs per task or per round, then ms of sweep overhead and of a round."""
    policy, make_env = ROWS[name]
    is_parallel = isinstance(policy, ParallelPolicy)
    small_env, large_env = (
        Parallel(make_env(d)) if is_parallel else make_env(d) for d in DIMENSIONS
    )
    simulate = partial(repjax.simulate, policy, seeds=SEED_COUNT)
    engine = simulate(small_env).engine
    steps_per_task = small_env.problem.N if engine == "rounds" else 1
    step_count = SEED_COUNT * small_env.total_tasks * steps_per_task

    def format_step_microseconds(seconds: float) -> str:
        return f"{float(f'{1e6 * seconds / step_count:.2g}'):g}"

    small_seconds = measure_warm_seconds(partial(simulate, small_env))
    large_seconds = measure_warm_seconds(partial(simulate, large_env))
    spec = {"seeds": SEED_COUNT, "env": small_env, "policy": [policy]}
    sweep_seconds = measure_warm_seconds(partial(repjax.run_sweep, spec, progress=False))
    run_rollouts = jax.jit(jax.vmap(lambda key: repjax.rollout(policy, small_env, key).regret))
    keys = jax.random.split(jax.random.key(0), SEED_COUNT)
    rollout_seconds = measure_warm_seconds(partial(run_rollouts, keys))

    large_entry = format_step_microseconds(large_seconds)
    parallel_entry = ""
    if small_env.problem.cards:
        large_entry = ""
    elif not is_parallel:
        parallel_entry = format_step_microseconds(
            measure_warm_seconds(partial(simulate, Parallel(small_env)))
        )
    return [
        name,
        engine.removesuffix("s"),
        format_step_microseconds(small_seconds),
        large_entry,
        parallel_entry,
        format_step_microseconds(rollout_seconds),
        f"{1e3 * (sweep_seconds - small_seconds):.0f}",
        f"{1e3 * measure_eager_round(policy, small_env):.2g}",
    ]


def main() -> None:
    warnings.simplefilter("ignore", repjax.RepjaxWarning)
    print("| | µs per | d = 8 | d = 32 | Parallel | `rollout` | Sweep (ms) | Eager (ms) |")
    for name in ROWS:
        component_name = name.split("`")[1]
        if not sys.argv[1:] or component_name in sys.argv[1:]:
            print(f"| {' | '.join(measure_row(name))} |", flush=True)
            jax.clear_caches()
    print(f"Peak memory: {get_peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
