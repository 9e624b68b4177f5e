"""What a program is: sizes, graphs, expressions and tensors. No files, no ATen and no GPU."""
