"""The built-in stages. They use nothing that a stage of your own cannot."""
