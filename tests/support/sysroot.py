"""Made-up /sys and /dev trees, for GGUF_PROFILE_SYSROOT."""


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def link(speed, width, best_speed=None, best_width=None):
    return {
        "current_link_speed": f"{speed:.1f} GT/s PCIe",
        "current_link_width": width,
        "max_link_speed": f"{best_speed or speed:.1f} GT/s PCIe",
        "max_link_width": best_width or width,
    }


def add_gpu(root, ordinal, slot=None, **files):
    """A GPU at the stand-in's address for `ordinal`, below a root port whose link is `slot`."""
    bus_id = f"0000:{0x0A + ordinal:02x}:00.0"
    port = root / f"sys/devices/pci0000:00/0000:00:{ordinal + 1:02x}.0"
    write(port, slot or link(16, 16))
    write(port / bus_id, {"vendor": "0x1002", "class": "0x038000", "numa_node": -1} | link(16, 16) | files)
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / bus_id).symlink_to(port / bus_id)
    return port / bus_id
