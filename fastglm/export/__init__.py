"""A fitted model as an ONNX graph or an SQL expression. Only `onnx` and `sql` import the `export` extra."""
