"""Files that are copied to where Ray runs. They use Ray's Python, which may be as old as 3.8."""
