"""Binding rules to parameters, the plan of a step, what stages are given, and running them."""
