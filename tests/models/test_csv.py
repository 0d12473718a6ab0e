"""The table of transitions, as people and spreadsheets write it."""

from pathlib import Path

import pytest
from numpy.testing import assert_allclose

from jaxrl_value.errors import InputError
from jaxrl_value.models import make_model, solve

DATA = Path(__file__).parents[2] / "examples" / "data"
HEADER = "state,action,next_state,probability,reward,terminal\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, **options):
        path = tmp_path / "model.csv"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return make_model(path, **options)

    return from_text


def test_the_sample_files():
    mdp = make_model(DATA / "machine.csv", start="worn")
    assert mdp.state_names == ("new", "worn", "broken", "sold")
    assert mdp.start.tolist() == [0, 1, 0, 0]
    assert_allclose(solve(mdp, 0).v, [1200, 350.3, 3000, 0])
    assert solve(make_model(DATA / "maze.txt"), 1).v[0] == -11


@pytest.mark.parametrize(
    "text",
    [
        HEADER + "a,go,a,0.25,-1.5,false\na,go,end,0.75,2,true\n",
        "\ufeffMy model\r\n\r\nState;Action;Next State;Probability;Reward;Done\r\n"
        "a;go;a;0,25;-1,5;FALSE\r\n;;;;;\r\na;go;end;0,75;2;TRUE",
        "reward\tp\tfrom\taction\tto\tterminal\towner\n−1.5\t25%\ta\tgo\ta\n2\t3/4\ta\tgo\t\tyes\tme\n",
        "# a comment\n," + HEADER + '0, "a" , go , a , .25 , -1.5e0 , 0\n1,a,go,end,0.75,+2,1\n',
    ],
)
def test_spellings_of_one_model(read, text):
    assert solve(read(text), 1).v[0] == pytest.approx(1.5)


def test_numbered_states_keep_their_numbers(read):
    mdp = read(HEADER + "10,x,2,1,0\n2,x,10,1,0\n")
    assert mdp.state_names == ("2", "10") and mdp.start.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header lacks state"),
        (HEADER, "no transitions"),
        ("state,action,next,reward\n", "Line 1: the header lacks probability"),
        ("state,action,next,p,reward,ends\n", "unknown column 'ends'"),
        ("state,action,next,p,reward,r\n", "two columns hold the reward"),
        (HEADER + "home,go,home,1,0\n\nhome,stay,hoem,1,0\n", "Line 4: Unknown next_state 'hoem'. Did you mean 'home'"),
        (HEADER + "a,go,a,-0.5,0\n", "Line 2: the probability '-0.5'"),
        (HEADER + "a,go,a,0.5,0\n", "Line 2: the probabilities of state 'a', action 'go' sum to 0.5"),
        (HEADER + "a,go,a,1,0\nA,stay,a,1,9\n", "Line 3: the state 'A' is spelled 'a' elsewhere"),
        (HEADER + "a,go,a,1,nan\n", "Line 2: the reward 'nan'"),
        (HEADER + "a,go,a,1,\n", "Line 2: the reward is empty"),
        (HEADER + 'a,go,a,1,"1,200"\n', "Line 2: the reward '1,200' is ambiguous"),
        (HEADER + "a,go,a,1,0,maybe\n", "Line 2: terminal must be"),
        (HEADER + "a,go,a,1,0,1,0\n", "Line 2: there are more cells"),
        (HEADER.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)
