"""The pytest plugin: `-p kernel_testing.plugin`."""

import os
import random
import zlib
from collections.abc import Iterator

import hypothesis
import pytest
import torch

from .cards import CARDS, SMALL_HOPPER, stand_in_card
from .interpreter import use_interpreter
from .slow import slow_but

_DEVICE = pytest.StashKey[torch.device]()
# The card that we tune for, and the one with software FP8 and the least shared memory.
_QUICK_ARCHS = (86, 90)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernel-testing")
    group.addoption(
        "--device",
        choices=["auto", "cpu", "cuda"],
        default="auto",
        help="where kernels run; cpu is Triton's interpreter",
    )
    group.addoption(
        "--default-device",
        action="store_true",
        help="make the kernels' device torch's default, as engines do",
    )
    group.addoption("--seed", type=int, default=0, help="mixed into each test's random seed")
    group.addoption(
        "--slow", action="store_true", help="also run the slow tests, as a release does"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and is skipped without one")
    config.addinivalue_line("markers", "host: uses no device; `-m 'not host'` saves GPU time")
    config.addinivalue_line("markers", "slow: takes long on a CPU, where it needs `--slow`")
    choice = config.getoption("--device")
    if choice == "auto":
        on_gpu = torch.cuda.is_available() and os.environ.get("TRITON_INTERPRET") != "1"
        choice = "cuda" if on_gpu else "cpu"
    if choice == "cpu":
        use_interpreter()
    elif not torch.cuda.is_available():
        raise pytest.UsageError("--device=cuda was given, but torch finds no CUDA device")
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # xdist's workers already fill the cores
    config.stash[_DEVICE] = torch.device(choice)
    if config.getoption("--default-device"):
        torch.set_default_device(choice)

    hypothesis.settings.register_profile(
        "kernels",
        max_examples=25,
        deadline=None,
        derandomize=True,
        # Shrinking would compile a kernel for each step.
        phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("kernels")


def pytest_report_header(config: pytest.Config) -> str:
    on_gpu = config.stash[_DEVICE].type == "cuda"
    where = torch.cuda.get_device_name() if on_gpu else "Triton's interpreter"
    return f"kernels run on {where}; torch {torch.__version__}; seed {config.getoption('--seed')}"


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and item.config.stash[_DEVICE].type != "cuda":
        pytest.skip("needs a GPU")
    on_cpu = item.get_closest_marker("host") or item.config.stash[_DEVICE].type == "cpu"
    if item.get_closest_marker("slow") and on_cpu and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(params=slow_but(CARDS, *_QUICK_ARCHS))
def arch(request: pytest.FixtureRequest) -> int:
    """Each architecture to compile for."""
    return request.param


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> torch.device:
    """The device on which tensors run the Triton kernels."""
    return request.config.stash[_DEVICE]


@pytest.fixture(autouse=True)
def _seeded_on_card(request: pytest.FixtureRequest, device: torch.device) -> Iterator[None]:
    seed = zlib.crc32(request.node.name.encode()) + request.config.getoption("--seed")
    random.seed(seed)
    torch.manual_seed(seed)
    with stand_in_card(SMALL_HOPPER if device.type == "cpu" else None):
        yield
    if request.node.get_closest_marker("gpu"):
        torch.cuda.empty_cache()  # these are the large tests, and workers share the card
