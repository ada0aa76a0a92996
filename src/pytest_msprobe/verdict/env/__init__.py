"""What differs between two machines, and which of it is the likeliest to explain other numbers."""
