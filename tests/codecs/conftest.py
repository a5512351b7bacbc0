import pytest

from gradwire.codecs import Kernels, kernels_for
from gradwire.codecs.reference import ReferenceKernels


@pytest.fixture(params=["cpu", "reference"])
def kernels(request: pytest.FixtureRequest) -> Kernels:
    return kernels_for("cpu") if request.param == "cpu" else ReferenceKernels()
