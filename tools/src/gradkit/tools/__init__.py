"""The `gradkit` command. Its flags are its interface: this package exports nothing."""

__all__: list[str] = []
