"""What `--model` means for a Hugging Face model, in `gradkit train` and `gradkit plan`."""
