"""What this machine has, read from local files and the environment. It needs no import and no network."""

import os
import re
from pathlib import Path

from .instances import CHIPS, INSTANCES, chip_of, resolve_instance

ROOT = Path("/")


def _read(path: str) -> str:
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""


def _device_names() -> list[str]:
    return sorted(path.name for path in (ROOT / "dev").glob("neuron*") if re.fullmatch(r"neuron\d+", path.name))


def has_device() -> bool:
    return bool(_device_names())


def local_target() -> str | None:
    """This instance's type, or only its family where that is all that is known. None without a Neuron device."""
    devices = _device_names()
    if not devices:
        return None
    product = _read("sys/devices/virtual/dmi/id/product_name")
    if product in INSTANCES:
        return product
    driver = _read(f"sys/devices/virtual/neuron_device/{devices[0]}/info/architecture/instance_type")
    for name in (product.split(".")[0], driver.lower()):
        if name in CHIPS:
            return name
    return None


def logical_core_size(target: str) -> int:
    """How many physical cores make a logical one. Compiler and runtime must agree on it."""
    chip, value = chip_of(target), os.environ.get("NEURON_LOGICAL_NC_CONFIG")
    if value not in (None, "1", str(chip.default_lnc)):
        raise ValueError(f"NEURON_LOGICAL_NC_CONFIG={value} does not work on {target}. Unset it.")
    return int(value or chip.default_lnc)


def available_cores(target: str) -> int:
    """The logical cores that this process may claim."""
    cores = len(_device_names()) * chip_of(target).cores // logical_core_size(target)
    visible, number = os.environ.get("NEURON_RT_VISIBLE_CORES"), os.environ.get("NEURON_RT_NUM_CORES")
    try:
        if visible:
            ranges = [[int(end) for end in part.split("-")] for part in visible.split(",")]
            return sum(any(ends[0] <= core <= ends[-1] for ends in ranges) for core in range(cores))
        return min(cores, int(number or cores))
    except ValueError:
        raise ValueError(
            f"Cannot read NEURON_RT_VISIBLE_CORES={visible} or NEURON_RT_NUM_CORES={number}: write them as 0-3 and 4."
        ) from None


def default_degree(target: str | None) -> int:
    """The largest listed degree for the cores here, or for a named instance type. 1 if neither is known."""
    local = local_target()
    if local is not None and (
        target is None or target == local or (target in CHIPS and CHIPS[target] == chip_of(local))
    ):
        degrees = INSTANCES[resolve_instance(local)].degrees
        return max((degree for degree in degrees if degree <= available_cores(local)), default=1)
    return INSTANCES[target].degrees[-1] if target in INSTANCES else 1


def memory_bytes() -> int:
    """This machine's memory, or its container's limit."""
    total, limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), _read("sys/fs/cgroup/memory.max")
    return min(total, int(limit)) if limit.isdigit() else total
