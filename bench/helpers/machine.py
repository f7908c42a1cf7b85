"""The hardware and the versions that a run's figures belong to."""

from __future__ import annotations

import json
import os
import platform
import re
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import yaml

from helpers.report import Table
from helpers.servers import command


def version_of(*program: str) -> str:
    if not shutil.which(program[0]):
        return "not installed"
    output = subprocess.run(program, capture_output=True, text=True).stdout
    found = re.search(r"\d+\.\d+[.\d]*", output)
    return found[0] if found else "unknown"


def describe(reference: Path | None) -> Table:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cores = len(os.sched_getaffinity(0))
    facts = {
        "CPU": f"{models[0] if models else platform.machine()}, {cores} cores",
        "Memory": f"{memory / 2**30:.0f} GiB",
        "System": f"{platform.system()} {platform.release().partition('-')[0]}",
        "Load average at the start": f"{os.getloadavg()[0]:.2f}",
        "FileManager MCP": version_of(*command("--version")),
        "Python": platform.python_version(),
        "PyYAML": yaml.__version__,
        "ripgrep": version_of("rg", "--version"),
        "SQLite": sqlite3.sqlite_version,
        "xmlstarlet": version_of("xmlstarlet", "--version"),
        "DuckDB": version_of(sys.executable, "-c", "import duckdb; print(duckdb.__version__)"),
        "wrk": version_of("wrk", "--version"),
        "Node.js": version_of("node", "--version"),
    }
    if reference:
        package = json.loads((reference.parent.parent / "package.json").read_text())
        facts["Reference server"] = f"`{package['name']}` {package['version']}"
    return Table("Machine", ("Item", "Value"), list(facts.items()))
