"""A state machine: random actions on gradkit's public interface, each followed by one fp64 process.

A new feature is one entry of `set_ups.AXES` or one function of `actions`.
"""
