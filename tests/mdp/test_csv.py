"""The table of transitions, as people and spreadsheets write it."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrl_value.errors import InputError
from jaxrl_value.mdp.catalog import make_model
from jaxrl_value.mdp.model import MDP
from jaxrl_value.solvers.solution import solve

DATA = Path(__file__).parents[2] / "examples" / "data"
HEADER = "state,action,next_state,probability,reward,terminal\n"
NOTED = HEADER.replace("terminal", "note")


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


@pytest.mark.parametrize(
    "header",
    [
        "idstatefrom,idaction,idstateto,probability,reward,done",
        "s,a,s',p,r,is_terminal",
        "From State,Action,To State,Prob.,Reward (EUR),Terminated",
        "s_t,a_t,s_t+1,P(s'|s a),r_t,done",
        "source,action,target,chance,payoff,terminal",
        "state,action,next_state,probability,reward,terminal,source",
    ],
)
def test_common_headers(read, header):
    assert_allclose(solve(read(header + "\n0,0,1,1,3,0\n1,0,0,1,4,1\n"), 1).v, [7, 4])


@pytest.mark.parametrize(
    ("delimiter", "half", "cell", "reward"),
    [
        (",", "1/2", "2.125", 2.125),
        (";", "0.5", "2.125", 2.125),
        ("\t", "0,5", "2,125", 2.125),
        ("|", "0,5", "2.125,5", 2125.5),
        (";", "0.5", "-2,125,000", -2125000),
        (";", "0,5", "2 125", 2125),
        (",", "0.5", "(12.5)", -12.5),
        (",", "0.5", "12-", -12),
        ("\t", "0,5", "2.125", None),
        ("\t", "50%", "2.125", None),
        (",", '"0,5"', "−2.125", None),
        ("|", "0.5", "2,125", None),
    ],
)
def test_a_mark_before_three_digits_is_a_decimal_only_if_the_file_shows_it(read, delimiter, half, cell, reward):
    text = HEADER.replace(",", delimiter) + (delimiter.join(["a", "x", "a", half, cell]) + "\n") * 2
    if reward is None:
        with pytest.raises(InputError, match=r"Line 2: the reward .* is ambiguous"):
            read(text)
    else:
        assert (read(text).reward == reward).all()


def test_columns_without_a_heading(read):
    assert solve(read(",s,a,next,p,r,\n0,a,x,b,1,1,\n1,b,x,b,1,0,\n"), 1).v[0] == 1  # row numbers, and nothing
    for text in "s,a,next,p,r,\na,x,a,1,1,yes\n", "?,s,a,next,p,r\n0,a,x,a,1,1\n0,a,y,a,1,1\n1,a,z,a,1,1\n":
        with pytest.raises(InputError, match=r"column \d has no heading"):
            read(text)


def test_minus_infinity_bars_an_action(read):
    assert read(HEADER + "a,x,a,1,1\na,y,a,0,-Inf\n").legal.tolist() == [[True, False]]


def test_file_types(tmp_path):
    table = tmp_path / "saved.TXT"
    table.write_text((HEADER + "a,x,b,1,2\nb,x,a,1,3,yes\n").replace(",", "\t"))
    mdp = make_model(table, start="b")
    assert mdp.start @ solve(mdp, 1).v == 3
    for name in "model.json", "model.npz", "model.xlsx", "model":
        (tmp_path / name).touch()
        with pytest.raises(InputError, match=r"\(\.csv, \.tsv or \.txt\)"):
            make_model(tmp_path / name)
    with pytest.raises(InputError, match=r"Did you mean 'Gridworld-3\.5'"):
        make_model("Gridworld-3.6")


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
        (NOTED + 'a,go,a,1,0,fine\na,x,a,1,2,"6 wide\na,y,a,1,-inf\n', "Line 3: a quote is left open"),
        ('note;s;a;next;p;r\n";a;x;a;1;0,5\n";a;y;a;1;2\n', "Line 2: a quote is left open"),
        (HEADER + 'a,go,a,1,0\n# so,"far\na,x,a,100%,(3)\n', "Line 3: a quote is left open"),
        (NOTED + "a,go,a,1,-12,500.25\n", "Line 2: the reward may be -12 or -12,500.25"),
        (NOTED + "a,go,a,1,3,why\na,x,a,1,2,5\n", "Line 3: the reward may be 2 or 2,5"),
        ("s,a,next,p,done,r,owner\na,go,a,1,0,3,me\na,x,a,1,0,2,500\n", "Line 3: the reward may be 2 or 2,500"),
        (HEADER + "a,go,a,1,2.500\na,x,a,1,(3.000.000)\n", "Line 2: the reward '2.500' is ambiguous"),
        ("s;a;next;p;r\na;x;a;0,5;1,000.5\na;x;a;0,5;2,500\n", "Line 3: the reward '2,500' is ambiguous"),
        (HEADER.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_files(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_notes_and_other_columns_that_hide_nothing(read):
    text = NOTED + 'a,x,a,1,2,"red, green, blue, pink, or grey\nsince 2020"\na,y,a,1,3.0,250\na,z,a,1,4,6" wide\n'
    assert read(text).reward.ravel().tolist() == [2, 3, 4]
    assert read("s,a,next,p,r,seen,done\na,x,a,1,2,250,0\na,y,a,1,3,7,1\n").reward.ravel().tolist() == [2, 3]


def test_a_start_that_names_a_numbered_state(tmp_path):
    path = tmp_path / "floors.csv"
    path.write_text(HEADER + "4,x,2,1,0\n2,x,3,1,0\n3,x,4,1,0\n")
    for mdp in MDP.from_csv(path, start=2), MDP.from_csv(path).replace(start=2), MDP.from_csv(path, start=[1, 0, 0]):
        assert mdp.start.tolist() == [1, 0, 0]
    with pytest.raises(InputError, match="start: the probabilities sum to 2"):
        mdp.replace(start=[1, 1, 0])


@pytest.mark.parametrize("form", ["%.18e", "%.1f", "%.3f"])
def test_a_table_of_floats_from_savetxt(tmp_path, form):
    rows = [[10, 1, np.nan, 1, 8, 1], [2, 0, 10, 1, 1, 0]]
    np.savetxt(tmp_path / "model.csv", rows, form, ",", header="Saved\nstate,action,next_state,p,r,done")
    mdp = MDP.from_csv(tmp_path / "model.csv")
    assert (mdp.state_names, mdp.action_names) == (("2", "10"), ("0", "1"))
    assert_allclose(solve(mdp, 0.5).v, [5, 8])


def test_only_whole_numbers_lose_their_decimals(read):
    header = "# state,action,next_state,p,r,done\ns,a,s',p,r\n"
    assert read(header + "0,go,1.0,1,0\n1,go,0.0,1,0").state_names == ("0", "1")
    assert read(header + "1.0,go,1.10,1,0\n1.10,go,1.0,1,0").state_names == ("1.0", "1.10")
    with pytest.raises(InputError, match=r"Line 4: is the state '1\.000' the same as '1'"):
        read(header + "1,go,1,1,0\n1.000,stay,1,1,0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s,a,next_state,p,r,done,Is allowed\na,x,a,1,1,0,1\na,y,a,1,9,0,0", "'Is allowed' would not count"),
        ("s,a,next_state,p,r\n#a,y,a,1,5\na,x,a,1,1", "may be a state or a comment"),
    ],
)
def test_rows_that_were_meant_to_be_left_out(tmp_path, text, message):
    (path := tmp_path / "model.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        make_model(path)
