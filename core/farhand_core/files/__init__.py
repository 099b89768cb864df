"""Reading and writing tensors in files. The ops of `farhand_core.ops.files` run this."""
