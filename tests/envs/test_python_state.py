"""A JAX environment may change Python data only if its results do not depend on that."""

import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_value as jv

TICKS = 0


def make(pay, start=lambda: 0.0, wrap=lambda step: step, **options):
    def step(key, state, action):
        return state, state, pay(action), False

    return jv.make_env((lambda key: (jnp.float32(start()),) * 2, wrap(step)), num_actions=2, **options)


class Shop:
    sales = 0

    def __init__(self):
        self.closing, self.stock, self.seen, self.cash = 365, np.array([900]), [], 0.0

    def open(self):
        self.day, self.fresh = 0, True
        return 0.0

    def last_day(self, action):
        self.day += 1
        return 5.0 if self.day == self.closing else 0.0

    def first_day(self, action):
        fresh, self.fresh = self.fresh, False
        return fresh * 1.0

    def sold_out(self, action):
        self.stock[0] -= 2
        return float(self.stock[0] <= 0)

    def long_history(self, action):
        self.seen.append(action)
        return float(len(self.seen) > 700)

    def takings(self, action):
        self.cash = self.cash + action
        return self.cash

    def all_shops(self, action):
        Shop.sales += 1
        return float(Shop.sales % 50 == 0)

    def shelf(self, action):
        self.stock += 1
        return jnp.asarray(self.stock)[action] * 1.0


@pytest.mark.parametrize(
    "method, name",
    [
        ("last_day", "day"),
        ("first_day", "fresh"),
        ("sold_out", "stock"),
        ("long_history", "seen"),
        ("takings", ""),
        ("all_shops", "sales"),
        ("shelf", "stock"),
    ],
)
def test_state_in_an_object_is_refused_each_time(method, name):
    shop = Shop()
    for _ in range(2):
        with pytest.raises(jv.InputError, match=f"Python-side state.*{name}"):
            make(getattr(shop, method), shop.open)


def test_state_in_globals_closures_and_iterators_is_refused():
    count, box, prices = 0, [0], itertools.cycle([1.0, 1.0, 1.0, 2.0])

    def in_global(action):
        global TICKS
        TICKS += 1
        return float(TICKS > 1)

    def in_cell(action):
        nonlocal count
        count += 1
        return jnp.where(count > 2_000, 1.0, action)

    def in_list(action):
        box[0] += 1
        return float(box[0] == 40)

    for pay in in_global, in_cell, in_list, lambda action: next(prices):
        with pytest.raises(jv.InputError, match="Python-side state"):
            make(pay)
    with pytest.raises(jv.InputError, match="count"):
        make(in_cell, wrap=jax.jit)


def test_state_that_a_reset_or_a_mask_changes_is_refused():
    course = types.SimpleNamespace(level=0)

    def harder(*_):
        course.level += 1
        return 0.0

    with pytest.raises(jv.InputError, match="level"):
        make(lambda action: float(course.level // 100), harder)
    with pytest.raises(jv.InputError, match="level"):
        make(lambda action: 0.0, mask=lambda *_: jnp.array([harder() == 0, course.level < 300]))


def test_counters_logs_and_caches_are_fine():
    log, notes = [], {"calls": 0}

    @functools.cache
    def prizes():
        return np.array([1.0, 3.0])

    def pay(action):
        notes["calls"] += 1
        log.append(action)
        if notes["calls"] % 1_000 == 0:
            jax.debug.print(f"call {notes['calls']}: {{}}", action + 1)
        return jnp.asarray(notes.setdefault("prizes", prizes()))[action]

    for wrap in jax.jit, lambda step: step:
        env = make(pay, wrap=wrap)
    assert notes["calls"] == len(log) < 5
    key = jax.random.key(0)
    assert env.step(key, env.reset(key, 2), jnp.arange(2)).reward.tolist() == [1, 3]
