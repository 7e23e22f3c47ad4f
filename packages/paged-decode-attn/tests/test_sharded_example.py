import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parent.parent / "examples" / "sharded_context.py"
# The ranks run the real kernels, in the interpreter.
LAUNCH = """
import kernel_testing, runpy, sys
kernel_testing.use_interpreter()
runpy.run_path(sys.argv[1], run_name="__main__")
"""


@pytest.mark.host
def test_two_ranks_agree_with_one():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        **os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": "",
        "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2",
    }  # fmt: skip
    command = [sys.executable, "-c", LAUNCH, str(EXAMPLE)]
    ranks = [
        subprocess.Popen(command, env={**shared, "RANK": rank}, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        outputs = [rank.communicate(timeout=120)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    assert "2 ranks on cpu agree with one" in outputs[0]
