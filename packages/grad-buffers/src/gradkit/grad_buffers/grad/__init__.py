"""What `.grad` is while a parameter has buffers."""
