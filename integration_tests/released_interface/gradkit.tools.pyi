# Written by test_public_interface.py.
# ruff: noqa
# fmt: off
