"""The examples' rules under pytest-benchmark, written as a user would in a test file of their own."""

from examples.own_rules import Adam, AdEMAMix, Lion
from gradkit.tools import speed_test

test_lion = speed_test(Lion, options={"weight_decay": 0.1})
test_ademamix = speed_test(AdEMAMix)
test_adam = speed_test(Adam)
test_adam_in_8_bits = speed_test(Adam, master_dtype="int8", moment_dtype="int8")
