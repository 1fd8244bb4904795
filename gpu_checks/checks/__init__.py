"""One file a part. Each has `checks(ranks)`, and each check is written once, for any device."""
