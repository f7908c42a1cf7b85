"""Takes a client script, in a process of its own, on the tour of the sample project."""

import json
import subprocess

from clients.sample import STEPS, check_tour
from harness import KEY, clean_env, command


def check_client(launch, mode, version, transport, server):
    """A script reads a plan as JSON on stdin, and prints the revision spoken and each outcome."""
    plan = {"mode": mode, "steps": STEPS}
    if transport == "stdio":
        plan["command"] = command("--stdio", "--config", server.config)
    else:
        plan.update(url=server.url, headers={"Authorization": f"Bearer {KEY}"})
    done = subprocess.run(
        launch,
        input=json.dumps(plan),
        env=clean_env(),
        capture_output=True,
        encoding="utf-8",
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["version"] == version
    check_tour(report["outcomes"])
