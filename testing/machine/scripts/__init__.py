"""Random training scripts that use `.grad`, run under real DDP and again after `compose`.

`writer` draws a script, `player` runs its lines on one of the `trainers`, and `runs` compares what they read.
"""
