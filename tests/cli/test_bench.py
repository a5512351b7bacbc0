import contextlib
import io
import json
from unittest import mock

import pytest
import torch

import gradwire as gw
from gradwire.cli.main import build_parser
from gradwire.cli.timing import interleave

METHODS = ["stock fp32", "stock bf16", "gradwire exact", "gradwire 4bit"]


def bench(*flags):
    args = build_parser().parse_args(["bench", "--rounds", "2", *flags])
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return args.run(args), output.getvalue()


def bench_with_a_fault(fault):
    real = gw.all_reduce

    def faulty(tensor, **options):
        real(tensor, **options)
        if torch.distributed.get_rank() == 1:
            tensor.copy_(tensor.roll(1) if fault == "shifted" else tensor * torch.nan)

    with mock.patch.object(gw, "all_reduce", faulty):
        return bench("--sizes", "16KB")


def test_json_has_each_method_at_each_size_with_its_own_error(ranks):
    (status, output), other = ranks(2).run(bench, "--sizes", "4,64KB", "--json")
    assert (status, other) == (0, (0, ""))
    results = json.loads(output)["results"]
    assert [(row["bytes"], row["method"]) for row in results] == [
        (size, method) for size in (4, 65536) for method in METHODS
    ]
    fp32, bf16, exact, four = (row["error"] for row in results[4:])
    assert max(fp32, exact) < 1e-7 < 1e-3 < bf16 < 1e-2 < four < 0.2


@pytest.mark.parametrize("fault", ["shifted", "nan"])
def test_a_wrong_sum_on_any_rank_fails_the_run(ranks, fault):
    (status, table), (other_status, _) = ranks(2).run(bench_with_a_fault, fault)
    assert status == other_status == 1
    wrong = [
        method
        for method in METHODS
        for line in table.splitlines()
        if method in line and "WRONG" in line
    ]
    assert wrong == METHODS[2:]


def test_contenders_take_turns_to_go_first():
    order = []
    trials = {name: lambda name=name: order.append(name) or len(order) for name in "abc"}
    assert interleave(trials, 3) == {"a": [1, 6, 8], "b": [2, 4, 9], "c": [3, 5, 7]}
