import pytest
import torch

from gradwire.testing import assert_same
from tests.models import mlp

NAN = float("nan")


def test_layout_and_nan_do_not_count():
    matrix = torch.tensor([[1.0, NAN], [3.0, 4.0]])
    assert_same({"a": (matrix, NAN, None)}, {"a": [matrix.T.contiguous().T, NAN, None]})
    with pytest.raises(AssertionError, match=r"\['0.weight'\] differs"):
        assert_same(mlp(0), mlp(1).state_dict())


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (
            {"x": 1, "y": [torch.tensor([1.0, 2.0, 3.0])], "z": 1},
            {"x": 1, "y": [torch.tensor([1.0, 2.25, 3.5])], "z": 2},
            r"^\['y'\]\[0\] differs: 2 of 3 elements, by up to 0.5 at \[2\] \(3.0 against 3.5\)",
        ),
        ({"x": 1}, {"x": 1, "y": 2}, r"\['y'\] is only in the second"),
        ([1, 2], [1], "2 items against 1"),
        (torch.ones(2), torch.ones(2).double(), r"float32 \[2\] against torch.float64"),
        (torch.ones(1), torch.ones(()), r"\[1\] against torch.float32 \[\]"),
        (torch.tensor(NAN), torch.tensor(0.0), "nan against 0.0"),
        (torch.tensor([True]), torch.tensor([False]), "True against False"),
        (torch.tensor(1), 1, "a Tensor against a int"),
        ({"lr": 0.1}, {"lr": 0.2}, "0.1 against 0.2"),
    ],
)
def test_names_the_first_difference(a, b, message):
    with pytest.raises(AssertionError, match=message):
        assert_same(a, b)
