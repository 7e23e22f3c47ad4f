"""Back ends for the programs that host our attention. Each is imported only once it is chosen."""
