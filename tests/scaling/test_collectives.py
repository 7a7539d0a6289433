import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import hybrid
from hybrid import collectives as c
from tests.runtime.support import assert_close, begin, floats, heavy
from tests.scaling import rank_checks
from tests.scaling.launch import ROOT, on_ranks

ON_THREE = [
    "each_collective_agrees_with_numpy",
    "a_failure_reaches_every_rank_and_the_next_run_works",
    "a_sharded_stream_gathers_heads_that_it_cannot_keep_apart",
]


@pytest.mark.parametrize(("ranks", "names"), [(2, list(rank_checks.CHECKS)), (3, ON_THREE)], ids=["2", "3"])
def test_the_checks_pass_on_every_rank(tmp_path, ranks, names):
    """One launch serves them all, since starting the ranks takes longer than most checks."""
    done = on_ranks(ranks, rank_checks.__file__, tmp_path, *names)
    outcomes = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    failures = [outcome for found in outcomes for outcome in found.values() if outcome != "passed"]
    assert not failures, "\n".join(failures)
    assert done.returncode == 0, done.stderr
    assert [list(found) for found in outcomes] == [names] * ranks


DESERTER = """
import os, pathlib, signal, sys, time
import hybrid
from hybrid import collectives as c

b = hybrid.GraphBuilder()
graph = b.build(y=c.all_reduce(b.input("x", "float32", [1])))
hybrid.load(graph, executor="host")  # both ranks have started, and the next load is quick
network = hybrid.load(graph, executor="host", rank_timeout=3)
if c.rank() == 1:
    {desertion}
try:
    {action}
except hybrid.HybridError as error:
    pathlib.Path(sys.argv[1]).write_text(str(error))
"""


@pytest.mark.parametrize(
    ("desertion", "action", "message"),
    [
        ("time.sleep(600)", "network.run_sync({'x': [1]})", "rank 0 waited 3 s for the other ranks"),
        ("raise RuntimeError", "hybrid.load(graph, executor='host', rank_timeout=0.5)", "to load the model"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "network.run_sync({'x': [1]})", None),
    ],
    ids=["stuck", "raised", "killed"],
)
def test_a_rank_that_never_comes_ends_the_job(tmp_path, desertion, action, message):
    script = DESERTER.format(desertion=desertion, action=action)
    done = on_ranks(2, "-c", script, tmp_path / "error", timeout=120)
    assert done.returncode != 0 and "imeout" not in done.stderr
    assert message is None or message in (tmp_path / "error").read_text()


WITHOUT_MPI = """
import sys
sys.modules["mpi4py"] = None
import hybrid
b = hybrid.GraphBuilder()
hybrid.load(b.build(y=hybrid.collectives.all_reduce(b.input("x", "float32", [1]))))
"""


def test_loading_without_mpi_says_how_to_install_it():
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "-c", WITHOUT_MPI], env=env, capture_output=True, text=True)
    assert 'ModelError: collectives need MPI: pip install "hybrid-executor[mpi]"' in done.stderr


def test_shapes_follow_the_number_of_ranks():
    _, x = begin("n", 6)
    assert str(c.all_gather(x, ranks=4).type) == "float32[4*n, 6]"
    assert str(c.reduce_scatter(x, -1, ranks=3).type) == "float32[n, 2]"
    assert {y.type for y in (c.all_reduce(x), c.broadcast(x), c.send(x, 1), c.recv(x, 1))} == {x.type}


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x: c.reduce_scatter(x, 1, ranks=4), "size 6 does not divide among 4"),
        (lambda x: c.all_gather(x, 2, ranks=2), "axis 2 is out of range"),
        (lambda x: c.all_gather(x, ranks=0), "ranks must be"),
        (lambda x: c.all_reduce(x, "mean"), "reduction must be"),
        (lambda x: c.all_reduce(x > 0), "cannot reduce bool"),
        (lambda x: c.send(x, -1), "peer must be"),
        (lambda x: c.broadcast(x.builder.constant(["a"])), "strings"),
        (lambda x: c.all_reduce(np.ones(2)), "takes a value of a GraphBuilder"),
    ],
)
def test_a_collective_that_cannot_work_is_refused(write, message):
    with pytest.raises(hybrid.ModelError, match=message):
        write(begin("n", 6)[1])


def test_collectives_and_what_holds_them_are_chained_in_the_order_written():
    b, x = begin(2, 8)
    first = c.all_reduce(heavy(x))
    held = b.cond(b.input("go", np.bool_, []), c.all_reduce, lambda x: x, x)
    graph = b.build(last=c.broadcast(x), held=held, first=first, free=b.python(np.copy, x))
    tasks = hybrid.HybridModelBuilder(graph).build().tasks
    (reduce, broadcast), (branch,), (free,) = (
        [k for k, task in enumerate(tasks) if task.executor == name]
        for name in ("collective", "control", "python")
    )
    assert reduce in tasks[branch].after and tasks[broadcast].after == (branch,) and not tasks[free].after


def test_a_share_is_built_without_mpi_and_holds_only_its_weights():
    b, x = begin("n", 256)
    up, down = floats(256, 512), floats(512, 256, seed=1)
    graph = b.build(y=b.op.Relu(x @ up) @ down)
    model = hybrid.HybridModelBuilder(graph, shard=(3, 4), executor="host").build()
    first, second = (data for data in model.plan.slots if np.ndim(data) == 2)
    assert_close(first, up[:, 384:])
    assert_close(second, down[384:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": (2, 2)}, "shard must be"),
        ({"shard": 2}, "shard must be"),
        ({"shard": (0, 3)}, "no product .* divide among 3"),
        ({"rank_timeout": 0}, "rank_timeout must be"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    b, x = begin("n", 256)
    with pytest.raises(hybrid.OptionError, match=message):
        hybrid.load(b.build(y=heavy(x)), **options)


def test_the_code_in_the_manual_runs_on_two_ranks():
    page = (ROOT / "docs" / "scaling.md").read_text(encoding="utf-8")
    blocks = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    done = on_ranks(2, "-m", "mpi4py", "-c", "\n".join(blocks))
    assert blocks and done.returncode == 0, done.stderr
