# Written by test_public_interface.py.
# ruff: noqa
# fmt: off
class ComposedTrainer(Trainer):
    def __init__(*args, zero_stage=0, stages=(), buffer_options=None, master_dtype=torch.float32, moment_dtype=torch.float32, **kwargs): ...
