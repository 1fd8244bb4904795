import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent.parent / "tools/scripts/two_hosts.py"
CANNOT_RUN = 77


@pytest.mark.slow
def test_two_levels_halve_the_bytes_between_hosts():
    flags = (
        []
        if os.environ.get("GRADKIT_LONG") == "1"
        else ["--steps=0", "--megabytes=4", "--repeats=2", "--rate=1000"]
    )
    with subprocess.Popen(
        [sys.executable, SCRIPT, *flags], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as script:
        output, errors = script.communicate()
    assert not list(Path("/run/netns").glob(f"gradkit-{script.pid}-*"))
    if script.returncode == CANNOT_RUN:
        pytest.skip(errors.strip())
    assert script.returncode == 0, errors
    times = output.partition("median time")[2]
    assert len(re.findall(r"(?:flat|two-level) (?:fp32|bf16|fp16|int8) +[\d.]+ ms", times)) == 8
    assert ("1000 Mbit/s" in times) != ("No limited rate was timed" in times)


def test_it_says_why_it_cannot_run():
    done = subprocess.run([sys.executable, SCRIPT], env={"PATH": ""}, capture_output=True, text=True)
    assert (done.returncode, "iproute2" in done.stderr) == (CANNOT_RUN, True)
