"""The built-in back ends. Each gathers its own form of every operation in `ops/`."""
