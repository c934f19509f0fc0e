"""`mezzo info`."""

from mezzo.cli.terminal import say


def info() -> None:
    """Show what this machine runs natively, and what `auto` picks."""
    from importlib.metadata import version

    import torch

    from mezzo import Runtime, hardware

    say(f"mezzo {version('mezzo')} on torch {torch.__version__}")
    for device in hardware.devices():
        native = ", ".join(unit for unit in hardware.Format if unit in hardware.native_formats(device))
        say(f"{device}: {hardware.device_name(device)}, with native {native}")
    say(f"\n{Runtime()}")
