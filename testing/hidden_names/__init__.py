"""Running gradkit as if torch had renamed one of its private names. Importing this imports no gradkit."""
