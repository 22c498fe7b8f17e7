"""What a model knows of its input's columns, and how it encodes them."""
