"""Running a function on several ranks: those that torchrun started, or ones started here."""

import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, start_processes

from gradkit.core import GradkitError
from gradkit.tools.choices import Device
from gradkit.tools.errors import CommandError, refusal_of
from gradkit.tools.limits import check_memory

RankMain = Callable[[torch.device], None]

DEFAULT_RANKS = 2
_BYTES_A_RANK = 100 << 20  # at least, once it has imported torch
TIMEOUT = timedelta(minutes=10)


def run_on_ranks(main: RankMain, ranks: int | None, device: Device) -> None:
    """Calls `main(device)` on every rank, inside a process group. A rank that fails ends them all."""
    kind = device_type(device)
    if under_launcher():
        _join_launcher(main, ranks, kind)
        return
    ranks = ranks or (min(DEFAULT_RANKS, torch.cuda.device_count()) if kind == "cuda" else DEFAULT_RANKS)
    _check_gpus(kind, ranks)
    check_memory(ranks * _BYTES_A_RANK, f"{ranks:,} ranks", "Pass fewer --ranks.")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks)
    if ranks == 1:
        _run_rank(main, dist.HashStore(), rank=0, ranks=1, device=_device(kind, 0))
    else:
        _start_ranks(main, ranks, kind)


def under_launcher() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys()


def device_type(device: Device) -> str:
    if device is Device.cuda and not torch.cuda.is_available():
        raise CommandError("torch finds no GPU. Leave --device out to run on the CPU.")
    return "cuda" if device is not Device.cpu and torch.cuda.is_available() else "cpu"


def _join_launcher(main: RankMain, ranks: int | None, kind: str) -> None:
    if ranks not in (None, int(os.environ["WORLD_SIZE"])):
        raise CommandError(f"The launcher started {os.environ['WORLD_SIZE']} ranks. Leave --ranks out.")
    _check_gpus(kind, int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
    # torchrun's store outlives a restart, and still holds the addresses of the ranks that died.
    store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
    _run_rank(main, store, rank, size, _device(kind, int(os.environ.get("LOCAL_RANK", 0))))


def _start_ranks(main: RankMain, ranks: int, kind: str) -> None:
    # It would name each rank that it ends.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    threads = max(1, torch.get_num_threads() // ranks)
    with tempfile.TemporaryDirectory(prefix="gradkit-") as folder:
        context = start_processes(_child, (main, ranks, kind, threads, folder), ranks, join=False)
        try:
            while not context.join():
                pass
        except (ProcessExitedException, ProcessRaisedException) as error:
            _check_none_was_killed([process.exitcode for process in context.processes])
            refusals = [path.read_text(encoding="utf-8") for path in sorted(Path(folder).glob("refusal-*"))]
            if refusals:
                raise CommandError(refusals[0]) from None
            cause = str(error).strip()
            if isinstance(error, ProcessRaisedException):  # no mistake of the user's, so its traceback stays
                print(cause, file=sys.stderr)
            raise CommandError(f"Rank {error.error_index} failed: {cause.splitlines()[-1]}") from None
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def _check_none_was_killed(exit_codes: list[int | None]) -> None:
    """Such a rank is the cause, even if another has reported the broken connection first."""
    consequences = (signal.SIGTERM, signal.SIGABRT)  # torch ends the others, and gloo may abort
    for rank, code in enumerate(exit_codes):
        if code is not None and code < 0 and -code not in consequences:
            cause = f"signal {-code} ({signal.strsignal(-code)}) ended it."
            raise CommandError(f"Rank {rank} failed: {cause}") from None


def _child(rank: int, main: RankMain, ranks: int, kind: str, threads: int, folder: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for a running collective
    torch.set_num_threads(threads)
    try:
        _run_rank(main, dist.FileStore(str(Path(folder, "store")), ranks), rank, ranks, _device(kind, rank))
    except CommandError as error:
        Path(folder, f"writing-{rank}").write_text(str(error), encoding="utf-8")
        Path(folder, f"writing-{rank}").replace(Path(folder, f"refusal-{rank}"))
        sys.exit(1)  # the parent shows the message, once


def _run_rank(main: RankMain, store: dist.Store, rank: int, ranks: int, device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
    checkpoints = logging.getLogger("gradkit.step.checkpoint")
    checkpoints.disabled = True  # every rank would log a failed save, which the command says once
    try:
        main(device)
        sys.stdout.flush()
    except GradkitError as error:
        raise CommandError(str(error)) from error
    except OSError as error:
        raise refusal_of(error) from error
    except (RuntimeError, MemoryError) as error:
        says_so = "can't allocate memory" in str(error)
        if not (says_so or isinstance(error, torch.OutOfMemoryError | MemoryError)):
            raise
        raise CommandError(f"Rank {rank} ran out of memory on {device}. Ask for smaller sizes.") from error
    finally:
        checkpoints.disabled = False
    dist.barrier()  # or a rank could close its sockets while another still reads from them
    dist.destroy_process_group()


def _check_gpus(kind: str, ranks: int) -> None:
    if kind == "cuda" and ranks > torch.cuda.device_count():
        raise CommandError(
            f"{ranks} ranks need {ranks} GPUs, and this node has {torch.cuda.device_count()}. "
            "Start fewer, or pass --device cpu."
        )


def _device(kind: str, local_rank: int) -> torch.device:
    return torch.device("cuda", local_rank) if kind == "cuda" else torch.device("cpu")
