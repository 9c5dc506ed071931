"""The output folder: three files, rewritten after each stage so that an interrupted run loses nothing."""

import json
import platform
import subprocess
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
# Of each stage's log, so that a sanitizer's flood of reports stays small enough to copy.
LOG_LIMIT_CHARACTERS = 500_000


class Report:
    def __init__(self, out: Path, logs: Path, weir: str) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self.logs = out, logs
        self.stages: list[dict[str, Any]] = []
        self.host = {
            "weir": output_of([weir, "--version"]),
            "system": platform.platform(),
            "gpus": output_of(["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]),
        }

    def add(self, name: str, status: str, seconds: float, note: str, data: Any) -> None:
        self.stages.append({"name": name, "status": status, "seconds": round(seconds, 1), "note": note, "data": data})
        print(f"{name:28} {status:8} {seconds:4.0f} s  {note}", flush=True)
        results = {"version": FORMAT_VERSION, "host": self.host, "stages": self.stages}
        (self.out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
        (self.out / "summary.md").write_text(self._summary())
        (self.out / "log.txt").write_text("".join(map(excerpt, sorted(self.logs.glob("*.log")))))

    def all_well(self) -> bool:
        return all(stage["status"] in ("passed", "skipped") for stage in self.stages)

    def _summary(self) -> str:
        lines = [f"- {key}: {value}" for key, value in self.host.items()]
        lines += ["", "| Stage | Status | Seconds | Note |", "|---|---|--:|---|"]
        for stage in self.stages:
            note = " ".join(stage["note"].split()).replace("|", "\\|")
            lines.append(f"| {stage['name']} | {stage['status']} | {stage['seconds']} | {note} |")
        return "\n".join(lines) + "\n"


def excerpt(log: Path) -> str:
    text, half = log.read_text(errors="replace"), LOG_LIMIT_CHARACTERS // 2
    if len(text) > LOG_LIMIT_CHARACTERS:
        text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
    return f"==== {log.stem}\n{text}\n"


def output_of(command: list[str]) -> str:
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return "; ".join(output.splitlines())
