"""The algorithms, by mode."""

from gradwire.algorithms.algorithm import Algorithm
from gradwire.algorithms.modes.asynchronous import Asynchronous
from gradwire.algorithms.modes.local_steps import LocalSteps
from gradwire.algorithms.modes.lockstep import Lockstep

ALGORITHMS: dict[str, Algorithm] = {each.mode: each for each in (Lockstep(), Asynchronous(), LocalSteps())}
