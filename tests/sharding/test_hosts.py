"""Two real processes on loopback. Run as a script, this file is one of them."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np

import combs_jax as cj

ROWS = np.random.default_rng(0).integers(3, 96, (24, 30)).tolist()
PAIRS = [(ROWS[0] + ids[:20], ids[20:]) for ids in ROWS]


def work(params):
    return {
        "scores": [result.logprob for result in cj.score(params, PAIRS)],
        "greedy": [result.tokens for result in cj.generate(params, ROWS[:2], max_new_tokens=5)],
    }


def member(address, rank, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    params = cj.load(folder, mesh=jax.make_mesh((2, 2), ("data", "model")))
    results = work(params)
    results["sampled"] = [one.tokens for one in cj.generate(params, ROWS[:2], max_new_tokens=5, temperature=2.0)]
    try:
        cj.score(params, PAIRS[rank::2])
    except cj.CombsError as error:
        results["error"] = str(error)
    print(json.dumps(results))


def test_two_processes_work_together(tmp_path):
    from tests.sharding.support import model

    cj.save(model(), tmp_path / "model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    commands = [[sys.executable, __file__, address, str(rank), tmp_path / "model"] for rank in range(2)]
    members = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        first, second = (json.loads(one.communicate(timeout=240)[0].splitlines()[-1]) for one in members)
    finally:
        for one in members:
            one.kill()
    want = work(model())
    assert first == second
    np.testing.assert_allclose(first["scores"], want["scores"], rtol=1e-4)
    assert first["greedy"] == want["greedy"] != first["sampled"]
    assert "different inputs" in first["error"]


if __name__ == "__main__":
    member(sys.argv[1], int(sys.argv[2]), sys.argv[3])
