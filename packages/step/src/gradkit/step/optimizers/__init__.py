"""torch's face of the rules and the engine: the classes that users build."""
