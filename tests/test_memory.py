from types import SimpleNamespace

from combs_jax import memory


def test_a_container_limit_caps_the_hosts_free_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_CGROUPS", [(tmp_path, "limit", "usage", "")])
    monkeypatch.setattr(memory, "_MEMINFO", tmp_path / "meminfo")
    files = {"limit": "max\n", "usage": "700\n", "meminfo": "MemAvailable:    1000 kB\n"}
    for name, text in (files | {"memory.stat": "anon 5\ninactive_file 50\nactive_file 400\n"}).items():
        (tmp_path / name).write_text(text)
    cpu = SimpleNamespace(platform="cpu")
    assert memory.free_bytes(cpu) == memory.most_bytes(cpu) == 1024_000
    (tmp_path / "limit").write_text("1000\n")
    assert (memory.free_bytes(cpu), memory.most_bytes(cpu)) == (350, 750)


def test_an_accelerator_reports_its_own():
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": 100, "bytes_in_use": 30})
    assert memory.free_bytes(device) == 70
