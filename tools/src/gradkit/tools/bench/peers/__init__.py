"""The other ways to do a job, beside which gradkit is timed, and the models that they all train."""
