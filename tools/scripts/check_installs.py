"""Installs the committed source in fresh environments outside the checkout, and runs it there.

The root comes from a wheel, an sdist and a git URL, and runs `gradkit train`. Each package is installed by
each command in its own README, with only what it declares, and runs that README's example.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TRAIN = ["train", "--device=cpu", "--steps=2", "--batch=4", "--context=16"]
EXAMPLE = re.compile(r"(?:<!-- ranks: (\d+) -->\n+)?```python\n(.*?)```", re.DOTALL)
JOIN_RANKS = "import torch.distributed\ntorch.distributed.init_process_group('gloo')\n"
LEAVE_RANKS = "torch.distributed.barrier()\ntorch.distributed.destroy_process_group()\n"


class Sandbox:
    """A clone, and an environment with only torch, which is copied for each check."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.clone, self.venv = folder, folder / "clone", folder / "venv"
        self._environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._environment |= {
            "PATH": os.pathsep.join(
                [str(self.venv / "bin"), str(folder / "builder/bin"), os.environ["PATH"]]
            ),
            "VIRTUAL_ENV": str(self.venv),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        }
        self.run("git", "clone", "--quiet", ROOT, self.clone)
        self.run(sys.executable, "-m", "venv", folder / "builder")
        self.run(folder / "builder/bin/pip", "install", "uv")
        self.run(sys.executable, "-m", "venv", self.venv)
        pins = (ROOT / "requirements-dev.txt").read_text().splitlines()
        self.run("pip", "install", next(pin for pin in pins if pin.startswith("torch==")))
        self.venv.rename(folder / "only-torch")

    @contextmanager
    def fresh(self, title: str) -> Iterator[None]:
        shutil.copytree(self.folder / "only-torch", self.venv, symlinks=True, copy_function=os.link)
        yield
        shutil.rmtree(self.venv)
        print(f"passed: {title}", flush=True)

    def run(self, *command: object, cwd: Path | None = None) -> str:
        words = list(map(str, command))
        done = subprocess.run(
            words, cwd=cwd or self.folder, env=self._environment, capture_output=True, text=True
        )
        if done.returncode:
            sys.exit(f"failed: {shlex.join(words)}\n{done.stdout}{done.stderr}")
        return done.stdout


def check_root(sandbox: Sandbox) -> None:
    built = sandbox.folder / "dist"
    sandbox.run("uv", "build", "--out-dir", built, sandbox.clone)
    for source in (*built.glob("*.whl"), *built.glob("*.tar.gz"), f"git+{sandbox.clone.as_uri()}"):
        with sandbox.fresh(f"pip install {str(source).replace(str(sandbox.folder), '')}"):
            sandbox.run("pip", "install", source)
            if "Kernel back end: cpu (Numba)" not in sandbox.run("gradkit", *TRAIN):
                sys.exit("failed: gradkit train did not run on Numba")


def check_part(sandbox: Sandbox, readme: Path) -> None:
    text = readme.read_text(encoding="utf-8")
    commands = re.findall(r"^((?:uv )?pip install .*?)(?: +#.*)?$", text, re.MULTILINE)
    if {command.split()[0] for command in commands} != {"pip", "uv"}:
        sys.exit(f"failed: {readme} should give a pip and a uv command")
    for command in commands:
        with sandbox.fresh(command):
            sandbox.run(
                *shlex.split(command.replace("$REPOSITORY", sandbox.clone.as_uri())), cwd=sandbox.clone
            )
            if readme.parent.name == "tools":
                sandbox.run("gradkit", *TRAIN)
            else:
                run_example(sandbox, *EXAMPLE.findall(text)[0])


def run_example(sandbox: Sandbox, ranks: str, code: str) -> None:
    script = sandbox.folder / "example.py"
    script.write_text(JOIN_RANKS + code + LEAVE_RANKS if ranks else code, encoding="utf-8")
    launcher = ["torchrun", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] if ranks else ["python"]
    sandbox.run(*launcher, script)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="gradkit-installs-") as folder:
        sandbox = Sandbox(Path(folder))
        check_root(sandbox)
        for pattern in ("kernels", "packages/*", "tools"):
            for readme in sorted(sandbox.clone.glob(f"{pattern}/README.md")):
                check_part(sandbox, readme)


if __name__ == "__main__":
    main()
