import pytest

from kernel_testing import software_fp8


@pytest.fixture(params=["hardware casts", "software casts"])
def _both_encoders(request):
    with software_fp8(request.param == "software casts"):
        yield
