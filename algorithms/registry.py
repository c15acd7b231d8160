"""The algorithms, by mode."""

from gradwire.algorithms import modes
from gradwire.algorithms.algorithm import Algorithm
from gradwire.core.discovery import subclasses_in

ALGORITHMS: dict[str, Algorithm] = {kind.mode: kind() for kind in subclasses_in(modes, Algorithm)}

# The modes that take each option. The first is the one that the option selects under `auto`.
MODE_OPTIONS = {
    option: sorted((mode for mode, each in ALGORITHMS.items() if option in each.options), key=lambda m: m != "local")
    for algorithm in ALGORITHMS.values()
    for option in algorithm.options
}
