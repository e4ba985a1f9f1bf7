"""The pass that transposes a program's arrays, compared with untransformed `vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from custom import FirstAxis, create_builtin_policy
from jax import lax
from jax.extend import core
from jax.interpreters import mlir
from test_streams import CASES

from repjax import rollout, simulate, trace
from repjax._config import registry
from repjax._xla.branching import when, when_rare
from repjax._xla.hashing import OpaqueError, hash_jaxpr
from repjax._xla.keys import make_replicate_key
from repjax._xla.normal import sample_normal
from repjax._xla.options import compile_lowered
from repjax._xla.rows import put_row, take_row
from repjax._xla.seeds_last import has_large_scatter, move_seeds_last
from repjax._xla.seeds_last.inspection import iter_equations
from repjax._xla.seeds_last.rules import RULES, find_rule
from repjax.envs import Arms, Dataset, Subspace
from repjax.policies import LinTS, LinUCB, SeqRepL
from repjax.simulation import Options, chunk_planning, create_job
from repjax.simulation.trace_cache import TraceCache

SHARED_MATRIX = np.cos(np.arange(12.0).reshape(4, 3))
INTERIOR_PADDING = [(-1, 0, 1), (0, 0, 0)]


def choose_index(x, n):
    return jnp.argmax(x.ravel()) % n


def double_until_large(x, key):
    return lax.while_loop(lambda y: jnp.abs(y).sum() < 40, lambda y: 2 * y + 0.1, x) / 20


def scan_rows(x, key):
    last, rows = lax.scan(lambda c, row: (c / 2 + row, c * x[0]), x[1], x, reverse=True)
    return rows + last


# Each takes one seed's [3, 4] array and key to another such array.
OPERATIONS = [
    double_until_large,
    scan_rows,
    lambda x, key: x + sample_normal(key, (3, 4)) + jax.random.uniform(key, (4,)),
    lambda x, key: x @ x.T @ x / 9 + (x @ SHARED_MATRIX)[:, :1] + jnp.einsum("ij,ij", x, x) / 9,
    lambda x, key: jnp.outer(x[:, 0], x[1]) + lax.dot_general(x[:, 1], x[2], (((), ()), ((), ()))),
    lambda x, key: x.reshape(4, 3).T[::-1] + x[:, None].squeeze(1) + jnp.arange(4.0),
    lambda x, key: jnp.pad(x, ((1, 0), (0, 2)))[:3, 1:5] + jnp.concatenate([x[1:], x[:1]]),
    lambda x, key: jnp.stack(jnp.unstack(x, axis=1)[::-1], 1) + jnp.tile(x[:, :2], (1, 2)),
    lambda x, key: jnp.hstack(jnp.split(x, 2, axis=1)[::-1]).cumsum(1) + jnp.sort(x, axis=0),
    lambda x, key: (
        x[choose_index(x, 3)]
        + x[:, choose_index(-x, 4), None]
        + jnp.asarray(SHARED_MATRIX).T[choose_index(x, 3)]
    ),
    lambda x, key: jnp.take_along_axis(x, jnp.argsort(x, axis=1), 1) + x[jnp.argmin(x, 0), 1],
    lambda x, key: x.at[choose_index(x, 3), 1].add(1.0).at[:, 2].set(x[:, 0]),
    lambda x, key: (
        put_row(x, take_row(x, choose_index(x, 3)), jnp.int32(1)) + take_row(x, 2, 1)[:, None]
    ),
    lambda x, key: x + jnp.tile(x, (13, 3)).sum(0)[:4] / 13 + jnp.tile(x, (2, 19)).max(),
    lambda x, key: jnp.tile(x, (1, 11)) @ jnp.tile(x.T, (11, 1)) @ x / 99,
    lambda x, key: x + (x > 0).argmax(1)[:, None] + (x > 9).argmin(0) + (x > 0).all(0),
    lambda x, key: (
        when(x[0, 0] > 0, jnp.sin, x) + when_rare(x[1, 1] > 0.5, lambda y: y @ x.T @ y / 9, x)
    ),
    lambda x, key: lax.cond(x.sum() > 0, jnp.cos, jax.nn.relu, x) + jax.checkpoint(jnp.sin)(x),
    lambda x, key: jnp.linalg.solve(x @ x.T + jnp.eye(3), x) + jnp.linalg.eigvalsh(x.T @ x) / 9,
    lambda x, key: jax.vmap(double_until_large, (0, None))(x, key),
    lambda x, key: jnp.subtract(*lax.optimization_barrier((x, x[0] ** 2))),
    lambda x, key: jnp.tile(x, (1, 12)).cumsum(1)[:, -4:] / 12 + x.cumsum(0),
    lambda x, key: x.at[jnp.array([0, 2])].apply(jnp.cos) + lax.cumsum(x, 1, reverse=True),
    lambda x, key: x.at[jnp.array([0, 7])].get(mode="fill", fill_value=2.0).sum(0) + x,
    lambda x, key: (
        lax.reshape(x[None], (3, 4), dimensions=(0, 2, 1)) + lax.pad(x, 1.0, INTERIOR_PADDING)[:3]
    ),
]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_a_random_program_of_every_operation_gives_the_results_of_vmap(seed, x64):
    order = np.random.default_rng(seed).permutation(len(OPERATIONS))

    def run_seed(replicate):
        key = make_replicate_key(seed, replicate)
        x = sample_normal(key, (3, 4))
        intermediates = []
        for index in order:
            result = OPERATIONS[index](x, jax.random.fold_in(key, index))
            x = jnp.tanh(result / 2) * 2
            intermediates.append(x)
        return intermediates

    run_batch = jax.vmap(run_seed)
    seeds = np.arange([11, 1, 3, 4, 40, 12][seed])
    np.testing.assert_allclose(
        jax.jit(move_seeds_last(run_batch))(seeds), jax.jit(run_batch)(seeds), atol=1e-9
    )


# Each has no rule, and takes one seed's vector to another of the same size.
FALLBACKS = [
    jnp.sort,
    lambda x: lax.top_k(x, x.size)[0],
    lambda x: lax.cummax(x) - x / 2,
    lambda x: jnp.sinh(x),
    lambda x: jnp.convolve(x, jnp.ones(3) / 3, "same"),
    lambda x: x.at[1].add(0.5),
]
SCORES = [
    lambda a, b, c: jnp.exp(-a) * b - c,
    lambda a, b, c: a * b + jnp.sqrt(c) * 0.3,
    lambda a, b, c: jnp.tanh(a) * c - jnp.log1p(b) * a,
    lambda a, b, c: jax.nn.sigmoid(a) * b + c / 3,
]
# Each is 0 or less in exact arithmetic.
SHORTFALLS = [
    lambda x: jnp.sort(x)[-2] - x[jnp.argmax(x)],
    lambda x: x[jnp.argmin(x)] - jnp.sort(x)[1],
    lambda x: 1.0 - (x == x.max()).sum(),
    lambda x: 1.0 - (x - jax.jit(jnp.min)(x) == 0).sum(),
    lambda x: 1.0 - (x == jnp.where(jnp.arange(x.size) > 0, x, -jnp.inf).max()).sum(),
    lambda x: 3.0 - (x >= jnp.sort(x)[-3]).sum(),
    lambda x: 1.0 * (jnp.argmax(x) >= x.size),
]


@pytest.mark.optimised
@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 6))]
)
def test_random_scores_from_fallback_primitives_equal_their_own_extremes(seed):
    rng = np.random.default_rng(seed)
    size = [50, 33, 47, 100, 65, 1100][seed]
    programs = [
        (rng.choice(FALLBACKS) if seed else jnp.sort, rng.choice(SCORES) if seed else SCORES[0])
        for _ in SHORTFALLS
    ]

    def compute_shortfalls(vectors):
        return [
            measure(score(*map(fallback, score_vectors)))
            for (fallback, score), measure, score_vectors in zip(
                programs, SHORTFALLS, vectors, strict=True
            )
        ]

    vectors = rng.random((64, len(SHORTFALLS), 3, size), "float32")
    lowered = jax.jit(move_seeds_last(jax.vmap(compute_shortfalls))).lower(vectors)
    shortfalls = compile_lowered(lowered, False, True, False)(vectors)
    np.testing.assert_array_less(np.max(shortfalls, axis=1), 1e-30)


class SortedScores(FirstAxis):
    def act(self, state, observation, key):
        a, b, c = (jnp.sort(jax.random.uniform(k, (50,))) for k in jax.random.split(key, 3))
        return observation[jnp.argmax(jnp.exp(-a) * b - c)]


@pytest.mark.optimised
def test_an_argmax_of_sorted_scores_has_the_regret_of_rollout():
    regret = simulate(SortedScores(), Arms(d=3, K=50, N=100), seeds=2).regret
    np.testing.assert_allclose(regret, [127.4, 58.4], atol=0.05)


@pytest.mark.parametrize("loop", ["scan", "shared", "batched"])
def test_a_buffer_that_each_seed_writes_is_not_transposed_inside_its_loop(loop, x64):
    def update_row(_, buffer):
        index = choose_index(buffer[0] + buffer[-1], 7)
        buffer = put_row(
            buffer, jnp.cos(take_row(buffer, index)) + take_row(buffer, 6 - index), index
        )
        return when(index == 3, lambda x: put_row(x, x[1] / 2, index), buffer)

    def rotate_rows(_, carry):
        index, buffer = carry
        row = jnp.cos(take_row(buffer, index))
        return choose_index(row, 7), put_row(buffer, row, index)

    def run_seed(buffer):
        step_count = {"scan": 9, "shared": jnp.int32(9) + 0, "batched": 5 + choose_index(buffer, 4)}
        buffer = lax.fori_loop(0, step_count[loop], update_row, buffer)
        buffer = lax.cond(True, lambda x: put_row(x, x[0], choose_index(x, 7)), jnp.sin, buffer)
        return lax.scan(
            lambda x, _: (rotate_rows(0, x), None), (choose_index(buffer, 7), buffer), length=5
        )[0]

    buffers = np.random.default_rng(0).normal(size=(5, 7, 3, 2))
    transformed = move_seeds_last(jax.vmap(run_seed))
    actual = jax.jit(transformed)(buffers)
    for array, expected in zip(actual, jax.jit(jax.vmap(run_seed))(buffers), strict=True):
        np.testing.assert_allclose(array, expected, rtol=1e-12)
    *_, last_loop = (
        x for x in jax.make_jaxpr(transformed)(buffers).eqns if x.primitive is lax.scan_p
    )
    transposes = (
        x for x in iter_equations(last_loop.params["jaxpr"]) if x.primitive is lax.transpose_p
    )
    assert max(equation.invars[0].aval.size for equation in transposes) < buffers.size


def test_a_scatter_keeps_its_update_function():
    def exponentiate_rows(x):
        return x.at[jnp.array([0, 2])].apply(jnp.exp)

    np.testing.assert_allclose(
        jax.jit(move_seeds_last(exponentiate_rows))(np.ones(3)), [np.e, 1, np.e], 1e-6
    )


def test_a_rule_does_not_apply_to_an_equation_with_an_unknown_parameter():
    equation = jax.make_jaxpr(lambda x: lax.cumsum(x, 0))(np.ones(3)).eqns[0]
    assert find_rule(equation) is not None
    assert find_rule(equation.replace(params=equation.params | {"exclusive": True})) is None


def test_a_users_primitive_is_not_mistaken_for_one_of_the_same_name():
    first_row = core.Primitive("exp")
    first_row.def_abstract_eval(lambda x: x)
    mlir.register_lowering(first_row, mlir.lower_fun(lambda x: x * 0 + x[0], False))
    x = np.arange(6.0).reshape(2, 3)
    np.testing.assert_array_equal(jax.jit(move_seeds_last(first_row.bind))(x), [x[0], x[0]])
    with pytest.raises(OpaqueError):
        hash_jaxpr(jax.make_jaxpr(first_row.bind)(x))


def test_a_product_keeps_its_algorithm():
    def square_matrix(x):
        return jnp.dot(x, x, precision=lax.DotAlgorithmPreset.BF16_BF16_F32)

    (equation,) = jax.make_jaxpr(square_matrix)(np.ones((3, 3), "float32")).eqns
    assert find_rule(equation) is None


@pytest.mark.parametrize("policy", [LinTS(), SeqRepL()], ids=type)
def test_this_release_of_jax_adds_no_parameter_that_disables_a_rule(policy):
    run = jax.vmap(lambda i: rollout(policy, Subspace(d=5, N=9), make_replicate_key(0, i)))
    equations = list(iter_equations(jax.make_jaxpr(run)(np.arange(2))))
    unknown = {
        (equation.primitive.name, name)
        for equation in equations
        if equation.primitive in RULES and RULES[equation.primitive].condition(equation)
        for name, value in equation.params.items()
        if value is not None and name not in RULES[equation.primitive].parameters
    }
    assert len(equations) > 100 and not unknown


class WritingToRef(FirstAxis):
    """Plays -e₁ if the reference starts from zeros in each round, as it must."""

    def act(self, state, observation, key):
        action = jax.new_ref(jnp.zeros(2))
        action[0] -= jnp.ceil(jax.random.uniform(key, minval=0.5))
        return action[...]


@pytest.mark.optimised
def test_a_policy_that_writes_to_a_reference_runs():
    env = Dataset(tasks=[[1, 0]], r=1, N=10, noise=0)
    np.testing.assert_array_equal(simulate(WritingToRef(), env, seeds=2).regret, [20, 20])
    np.testing.assert_array_equal(trace(WritingToRef(), env).action[0], [[-1, 0]] * 10)


def test_argmax_keeps_the_first_of_ties_and_any_nan():
    x = np.random.default_rng(0).choice(
        [0, 1, -np.inf, np.inf, np.nan], (200, 70), p=[0.5, 0.46, 0.015, 0.015, 0.01]
    )
    for jax_function, numpy_function in (jnp.argmax, np.argmax), (jnp.argmin, np.argmin):
        np.testing.assert_array_equal(
            jax.jit(move_seeds_last(jax.vmap(jax_function)))(x), numpy_function(x, axis=1)
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", registry.POLICIES)
def test_every_built_in_gives_the_regrets_of_vmap(name, x64):
    policy = create_builtin_policy(name, **{"experts": 8} if name == "boss" else {})
    run_batch = jax.vmap(lambda i: rollout(policy, CASES[name], make_replicate_key(0, i)).regret)
    actual = jax.jit(move_seeds_last(run_batch))(np.arange(9))
    expected = jax.jit(run_batch)(np.arange(9))
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


def test_large_programs_keep_the_seeds_first():
    def is_batch_minor(policy, env):
        inputs = create_job(policy, [env], Options(1)).build_inputs()
        return TraceCache().get_trace(inputs).prefers_batch_minor

    assert is_batch_minor(LinTS(), Subspace(d=5, N=9))
    assert not is_batch_minor(LinTS(), Subspace(d=100, N=9)) and not is_batch_minor(
        LinUCB(), Arms(K=999, N=9)
    )
    written = jax.make_jaxpr(lambda x: lax.fori_loop(0, 9, lambda i, x: x.at[i].set(1), x))
    assert has_large_scatter(written(jnp.ones(999))) and not has_large_scatter(written(jnp.ones(9)))


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("policy", [LinTS(), LinUCB(lazy=0.3)], ids=["rounds", "holds"])
def test_a_replicate_does_not_depend_on_its_chunk(policy, monkeypatch):
    def regrets(chunk):
        monkeypatch.setattr(chunk_planning, "choose_chunk_size", lambda *_: (chunk, 1))
        return simulate(policy, Subspace(d=5, N=200, tau=2), seeds=64).regret

    for chunk in (4, 256):
        np.testing.assert_array_equal(regrets(chunk), regrets(64))
