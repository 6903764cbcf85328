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


APU = {"hwmon/hwmon3/in1_label": "vddnb"}
QEMU_PORT = {"vendor": "0x104c", "device": "0x8233"} | link(2.5, 1)
USB4_PORT = {"vendor": "0x1022", "device": "0x14ef"} | link(2.5, 1)
NVIDIA = {"vendor": "0x10de", "class": "0x030200"}


def vram(total, used=0):
    return {"mem_info_vram_total": total, "mem_info_vram_used": used}


def add_gpu(root, ordinal, slot=None, **files):
    """The stand-in's card number `ordinal`, below a port whose files are `slot`. Its partitions have no entries."""
    bus_id = f"0000:{0x0A + ordinal:02x}:00.0"
    port = root / f"sys/devices/pci0000:00/0000:00:{ordinal + 1:02x}.0"
    write(port, slot or link(16, 16))
    write(port / bus_id, {"vendor": "0x1002", "class": "0x038000", "numa_node": -1} | link(16, 16) | files)
    (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
    (root / "sys/bus/pci/devices" / bus_id).symlink_to(port / bus_id)
    return port / bus_id
