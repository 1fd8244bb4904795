import os

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there
