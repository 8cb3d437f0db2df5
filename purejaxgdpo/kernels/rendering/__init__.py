"""From a graph to LLVM IR: the order of its nodes, their places in memory, and their instructions."""
