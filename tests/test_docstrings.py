"""`help()` serves every public name."""

import doctest
import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_value as jv
from jaxrl_value.agents import recipes
from jaxrl_value.parts import registry

NOT_MADE_BY_USERS = "InputError", "Run", "Runs", "SearchResult", "Solution", "Spec", "TrainState"


@pytest.mark.parametrize("name", jv.__all__)
def test_a_name_explains_its_arguments_and_its_example_runs(name, tmp_path, monkeypatch):
    thing = getattr(jv, name)
    doc = inspect.getdoc(thing)
    if callable(thing) and name not in NOT_MADE_BY_USERS:
        signature = inspect.signature(thing)
        arguments = signature.parameters.keys() - {"parent"} - ({"name"} if "parent" in signature.parameters else set())
        assert "_class" not in arguments and signature.return_annotation is not Any
        assert [x for x in arguments if not re.search(rf"(?m)^ +[\w*, ]*\b{x}\b[\w, ]*:", doc)] == []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(recipes, "RECIPES", dict(recipes.RECIPES))
    before, said = dict(registry.OWN), []
    names = {"jv": jv, "jax": jax, "jnp": jnp, "np": np, "__name__": __name__}
    result = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(doc, names, name, None, 0), out=said.append
    )
    for added in registry.OWN.keys() - before.keys():
        del registry.OWN[added]
    assert result.attempted and not result.failed, "".join(said)
