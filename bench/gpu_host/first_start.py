"""A server's first start on a GPU, which tunes its kernels, and the second, which only finishes that."""

import os
import re
from concurrent.futures import Future
from pathlib import Path

from . import oracle
from .job import Job, Outcome
from .server import serve


def untuned_cache(folder: Path) -> list[str]:
    """The start of a command that runs Weir with `folder` as its cache, and leaves the host's own alone.

    A new folder has the kernels that are compiled already, and no tuning.
    """
    kernels = Path("weir/cuda-v1")
    if not folder.exists():
        (folder / kernels).mkdir(parents=True)
        for path in (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / kernels).glob("*"):
            if not path.name.startswith("tuning-"):
                (folder / kernels / path.name).symlink_to(path)
    return ["env", f"XDG_CACHE_HOME={folder}"]


def check(weir: list[str], pending: Future[oracle.Reference], job: Job) -> Outcome:
    """Judges the tuned kernels by the oracle."""
    weir = [*untuned_cache(job.log.with_suffix("")), *weir]
    outcome = oracle.check(weir, "cuda", oracle.ROUNDED_LIMITS, pending, job)
    with serve(weir, pending.result().checkpoint, "cuda", job):
        log = job.log.read_text(errors="replace")
    if failure := re.search(r"tuning failed.*", log):
        return Outcome(False, failure[0], outcome.data)
    tunings = re.findall(r"tuned [1-9]\d* kernel shapes.*", log)
    has_resumed = "tuning ran out of time" in log and len(tunings) == 2
    if not has_resumed and (len(tunings) != 1 or "using the stored tuning" not in log):
        return Outcome(False, f"two starts tuned {len(tunings)} times", outcome.data)
    return outcome._replace(note=f"{tunings[0]}; {outcome.note}")
