"""Support code that the test suites of all parts share."""
