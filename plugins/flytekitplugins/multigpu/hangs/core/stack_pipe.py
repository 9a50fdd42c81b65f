"""The files through which the agent reads the main thread's stack of a rank that has very many threads."""

PIPE = "main-stack.pipe"
# The rank can write again only once it has the GIL. Until then its stack is the one that the agent has kept here.
LAST_READ = "main-stack.txt"
FILLER = b"\0"
