"""How workers train together: the algorithms, their merge rules, the scaling rule and the planner."""
