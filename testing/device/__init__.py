"""A simulated accelerator. Work runs at once on the CPU, and is judged as if streams had run it later."""

from testing.device.faults import DeviceFault
from testing.device.simulation import Simulation, simulated_device

__all__ = ["DeviceFault", "Simulation", "simulated_device"]
