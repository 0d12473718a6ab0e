"""Running any optax optimiser at a learning rate that is traced, and that follows the run and not a count of updates.

The optimiser is made anew for each update, from the present rate. That is all that Adam needs. The rest of this file is
for those that keep the rate in their state, want more than a gradient, or keep weights of their own.
"""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax import contrib

from jaxrl_value.backend.dataflow import depends
from jaxrl_value.backend.trees import PyTree, strongly_typed
from jaxrl_value.errors import InputError, unknown
from jaxrl_value.parts.precision import cast_like, has_low_precision, widened
from jaxrl_value.parts.schedules import Progress, Scheduled, value_at

Factory = Callable[..., optax.GradientTransformation]
Loss = Callable[[PyTree], jax.Array]

OPTIMIZERS = {
    name: getattr(optax, name)
    for name in ("adabelief", "adagrad", "adam", "adamw", "amsgrad", "lion", "nadam", "radam", "rmsprop", "sgd")
}
ADVICE = (
    "optimizer must be a function of the learning rate, such as optax.adam or "
    "lambda rate: optax.sgd(rate, momentum=0.9). Set the rate itself with learning_rate."
)
_INJECTED = optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState


class Configured(functools.partial):
    """One of `OPTIMIZERS` with keywords, written `adam(eps=1e-4)`. Unlike a lambda, it can be stored and compared."""

    name: str

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{key}={value!r}' for key, value in self.keywords.items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Configured) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


def named_optimizer(name: str, /, **keywords: Any) -> Factory:
    if name not in OPTIMIZERS:
        raise unknown("optimizer", name, OPTIMIZERS)
    if not keywords:
        return OPTIMIZERS[name]
    if "learning_rate" in keywords:
        raise InputError(f"Set the rate with the agent's learning_rate, not inside {name}(...).")
    known = list(inspect.signature(OPTIMIZERS[name]).parameters)[1:]
    for key in keywords.keys() - known:
        raise unknown(f"keyword of {name}", key, known)
    configured = Configured(OPTIMIZERS[name], **dict(sorted(keywords.items())))
    configured.name = name
    return configured


class MasterState(NamedTuple):
    """The state for parameters of low precision, which are these float32 `weights`, rounded."""

    inner: optax.OptState
    weights: PyTree


def master_weights(state: optax.OptState, params: PyTree) -> PyTree:
    """`params` before they were rounded."""
    return state.weights if isinstance(state, MasterState) else params


def following_params(state: optax.OptState, params: PyTree) -> optax.OptState:
    """`state`, after something else has changed some of `params`."""
    if not isinstance(state, MasterState):
        return state
    return state._replace(
        weights=jax.tree.map(lambda w, p: jnp.where(w.astype(p.dtype) == p, w, p), state.weights, params)
    )


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """A user's `optimizer` and `learning_rate` together."""

    factory: Factory
    schedule: Scheduled

    def init(self, params: PyTree) -> optax.OptState:
        """The first state. Raises InputError if no update could be made from it."""
        weights = widened(params)
        try:
            state = strongly_typed(self._at(self._peak(), weights).init(weights))
            state = MasterState(state, weights) if has_low_precision(params) else state
            jax.eval_shape(lambda: self.update(state, params, weights, Progress(), jnp.float32(0), _any_loss))
        except InputError:
            raise
        except Exception as error:  # a user's function can raise anything
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
            raise InputError(
                f"This optimizer cannot update the network ({cause}). It gets the rate as a traced scalar, and each "
                "update gets a batch's mean gradient, the parameters, and value, grad, value_fn and obj_fn."
            ) from error
        return state

    def update(
        self,
        state: optax.OptState,
        params: PyTree,
        gradient: PyTree,
        progress: Progress,
        loss: jax.Array,
        loss_of: Loss,
    ) -> tuple[PyTree, optax.OptState]:
        """The next parameters and state. `loss` is `loss_of(params)`."""
        weights, rate = master_weights(state, params), value_at(self.schedule, progress)
        inner = state.inner if isinstance(state, MasterState) else state

        def value_fn(tried: PyTree, obj_fn: Any = None) -> jax.Array:  # a line search hands on the extras it lacks
            return loss_of(cast_like(tried, params))

        def step(rate: jax.Array) -> tuple[PyTree, optax.OptState]:
            extras = {"value": loss, "grad": gradient, "value_fn": value_fn, "obj_fn": value_fn}
            optimizer = self._at(rate, weights)
            return optimizer.update(gradient, _with_present_hyperparams(inner, optimizer, weights), weights, **extras)

        change, moved = step(rate)
        if self._starts_from_rate(weights) and not depends(lambda rate: step(rate)[0], np.float32(1)):
            # The rate only set the first step sizes, as in Rprop. They were the peak's, so scale the step from there.
            change = optax.tree.scale(rate / jnp.maximum(self._peak(), 1e-30), change)
        jax.tree.map(_check_same_shape, (change, moved), (weights, inner))
        weights, moved = optax.apply_updates(weights, change), cast_like(moved, inner)
        return cast_like(weights, params), MasterState(moved, weights) if isinstance(state, MasterState) else moved

    def _peak(self) -> jax.Array:
        """The schedule's highest rate, which after a warm-up is not its first."""
        rates = jax.vmap(lambda fraction, updates: value_at(self.schedule, Progress(fraction, updates=updates)))
        return rates(np.linspace(0, 1, 101, dtype=np.float32), np.geomspace(1, 1e8, 101).astype(np.int32) - 1).max()

    def _starts_from_rate(self, weights: PyTree) -> bool:
        return depends(lambda rate: self._at(rate, weights).init(weights), np.float32(1))

    def _at(self, rate: jax.Array, weights: PyTree) -> optax.GradientTransformationExtraArgs:
        made: Any = self.factory(rate)
        if isinstance(made, optax.MultiSteps):
            made = optax.GradientTransformationExtraArgs(made.init, made.update)
        if not (hasattr(made, "init") and hasattr(made, "update")):
            raise InputError(f"{ADVICE} This one returns a {type(made).__name__}.")
        made = optax.with_extra_args_support(made)
        return _holding_slow_weights(made) if _looks_ahead(made, weights) else made


def ignores_rate(factory: Factory) -> bool:
    """Whether this is like `lambda _: optax.adam(1e-3)`. False where a stand-in for the network cannot tell."""

    def first_update(rate: Any) -> PyTree:
        optimizer, params = Optimizer(factory, rate), _stand_in()
        return optimizer.update(optimizer.init(params), params, params, Progress(), jnp.float32(0), _any_loss)

    with contextlib.suppress(InputError):
        return not _is_listed(factory) and not depends(first_update, np.float32(1))
    return False


def finds_own_rate(factory: Factory) -> bool:
    """Whether its rate multiplies an estimate of its own, as Prodigy's does. At Adam's rates it stands still."""
    kinds = (
        contrib.ProdigyState,
        contrib.DAdaptAdamWState,
        contrib.DoGState,
        contrib.DoWGState,
        optax.ScaleByAdaDeltaState,
    )
    with contextlib.suppress(InputError):
        return not _is_listed(factory) and _holds(
            jax.eval_shape(lambda: Optimizer(factory, 1).init(_stand_in())), kinds
        )
    return False


def _is_listed(factory: Factory) -> bool:
    return isinstance(factory, Configured) or any(factory is listed for listed in OPTIMIZERS.values())


def _stand_in() -> PyTree:
    return {"params": {"kernel": jnp.ones((2, 2), jnp.float32), "bias": jnp.ones(2, jnp.float32)}}


def _any_loss(params: PyTree) -> jax.Array:
    return jnp.asarray(optax.tree.sum(params), jnp.float32)


def _check_same_shape(new: jax.Array, old: jax.Array) -> None:
    if jnp.shape(new) != jnp.shape(old):
        raise ValueError(f"it turns an array of shape {jnp.shape(old)} into {jnp.shape(new)}")


def _holds(state: optax.OptState, kind: Any) -> bool:
    return any(isinstance(node, kind) for node in jax.tree.leaves(state, lambda node: isinstance(node, kind)))


def _with_present_hyperparams(state: Any, optimizer: optax.GradientTransformation, weights: PyTree) -> optax.OptState:
    """`optax.inject_hyperparams` reads its arguments from the state, so put those of `optimizer` there."""

    def renew(old: Any, new: Any) -> Any:
        if not isinstance(old, _INJECTED):
            return old
        return old._replace(hyperparams=new.hyperparams, inner_state=renew_all(old.inner_state, new.inner_state))

    def renew_all(old: Any, new: Any) -> Any:
        return jax.tree.map(renew, old, new, is_leaf=lambda node: isinstance(node, _INJECTED))

    return renew_all(state, optimizer.init(weights)) if _holds(state, _INJECTED) else state


def _looks_ahead(optimizer: optax.GradientTransformation, weights: PyTree) -> bool:
    with contextlib.suppress(Exception):  # others may refuse the pair, as those with a mask for the parameters do
        return _holds(jax.eval_shape(optimizer.init, optax.LookaheadParams(weights, weights)), optax.LookaheadState)
    return False


def _holding_slow_weights(lookahead: optax.GradientTransformationExtraArgs) -> optax.GradientTransformationExtraArgs:
    """`optax.lookahead` for plain parameters: they are the fast weights, and the slow ones join the state."""

    def update(gradient: PyTree, state: Any, fast: PyTree = None, **extras: Any) -> tuple[PyTree, Any]:
        inner, slow = state
        change, inner = lookahead.update(gradient, inner, optax.LookaheadParams(fast, slow), **extras)
        return change.fast, (inner, optax.apply_updates(slow, change.slow))

    return optax.GradientTransformationExtraArgs(
        lambda weights: (lookahead.init(optax.LookaheadParams.init_synced(weights)), weights),
        update,  # type: ignore[arg-type]
    )
