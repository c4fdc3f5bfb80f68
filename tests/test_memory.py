from types import SimpleNamespace

from combs_jax import memory


def test_a_container_limit_caps_the_hosts_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "limit", "usage", "inactive_file")])
    for name, text in {"limit": "max\n", "usage": "700\n", "memory.stat": "anon 5\ninactive_file 50\n"}.items():
        (tmp_path / name).write_text(text)
    assert memory.free_host_bytes() > 2**20
    (tmp_path / "limit").write_text("1000\n")
    assert memory.free_bytes(SimpleNamespace(platform="cpu")) == 350


def test_an_accelerator_reports_its_own():
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 100, "bytes_in_use": 30})
    assert memory.free_bytes(device) == 70
