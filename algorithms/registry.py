"""The algorithms, by mode."""

from gradwire.algorithms.algorithm import Algorithm
from gradwire.algorithms.asynchronous import Asynchronous
from gradwire.algorithms.local_steps import LocalSteps
from gradwire.algorithms.lockstep import Lockstep

ALGORITHMS: dict[str, Algorithm] = {each.mode: each for each in (Lockstep(), Asynchronous(), LocalSteps())}
