"""Adapters for training frameworks. Each needs its extra, so nothing here is imported unasked."""
