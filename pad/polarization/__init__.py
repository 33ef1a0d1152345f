"""From four polarizer frames (0, 45, 90 and 135 degrees) to Stokes parameters."""

from pad.capture.registration import RegistrationError, demosaic
from pad.polarization.parameters import aolp, dolp, stokes
from pad.polarization.registration import Registration, register

__all__ = ["Registration", "RegistrationError", "aolp", "demosaic", "dolp", "register", "stokes"]
