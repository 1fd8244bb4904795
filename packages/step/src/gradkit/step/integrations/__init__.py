"""Fitting into a loop or a framework. An adapter needs its extra, so none is imported unasked."""
