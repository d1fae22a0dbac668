"""Says at the end of an `up` where its time went.

The provider times each operation, and only the program knows when the last has ended. So the times
pass through a temporary file, and nothing of them enters the state.
"""
